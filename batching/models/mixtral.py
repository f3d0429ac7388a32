"""Mixtral: a Mistral whose MLPs are mixtures of experts (MoE)."""

from batching.checkpoint.gguf.metadata import GgufMetadata, moe_config
from batching.layers.specs import DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel

_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads(config, window=common.sliding_window(config))
    layers = [(common.attention(layer, heads), common.moe(config, layer)) for layer in common.layer_names(config)]
    return common.decoder(config, layers)


def gguf_config(gguf: GgufMetadata) -> Json:
    """Mixtral has no GGUF architecture of its own. Its files say llama or mistral3, and record no window."""
    experts = moe_config(gguf, count_key="num_local_experts", width_key="intermediate_size")
    return {"model_type": "mixtral", "sliding_window": None} | experts


FAMILY = [LanguageModel("mixtral", build_decoder, _DEFAULTS)]
