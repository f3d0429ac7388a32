"""Llama: full attention and a gated MLP in every layer."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import deinterleave_rope
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config
from batching.layers.specs import DecoderConfig
from batching.models import common, mixtral
from batching.models.base import Json, LanguageModel


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads(config)
    layers = [(common.attention(layer, heads), common.mlp(config, layer)) for layer in common.layer_names(config)]
    return common.decoder(config, layers)


def gguf_config(gguf: GgufMetadata) -> Json:
    """Mixtral's files say llama too. So do Mistral's, which record no window and therefore run as Llama."""
    return mixtral.gguf_config(gguf) if gguf.get("expert_count") else mlp_config(gguf)


FAMILY = [
    LanguageModel("llama", build_decoder),
    GgufArchitecture("llama", model_type="llama", config=gguf_config, restore=deinterleave_rope),
]
