"""Gemma 1, written as a file in batching/models/ would be. The server does not register it, so that a test can.

It is a Llama with GELU, scaled embeddings, and norms that multiply by 1 + weight.
"""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import subtract_one_from_norms
from batching.layers.specs import DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads(config)
    layers = [(common.attention(layer, heads), common.mlp(config, layer)) for layer in common.layer_names(config)]
    return common.decoder(config, layers, norm_offset=1.0, embedding_gain=config["hidden_size"] ** 0.5)


FAMILY = [
    LanguageModel("gemma", build_decoder, defaults={"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}),
    GgufArchitecture("gemma", model_type="gemma", restore=subtract_one_from_norms),
]
