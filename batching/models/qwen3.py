"""Qwen3: a Qwen2 with a norm on each head's queries and keys."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.layers.specs import DecoderConfig
from batching.models import common, qwen2
from batching.models.base import Json, LanguageModel


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads_by_layer_type(config)
    layers = []
    for index, layer in enumerate(common.layer_names(config)):
        attention = common.attention(layer, heads[qwen2.layer_type(config, index)], head_norm=True)
        layers.append((attention, common.mlp(config, layer)))
    return common.decoder(config, layers)


FAMILY = [
    LanguageModel("qwen3", build_decoder, defaults={"sliding_window": 4096, "head_dim": 128}),
    GgufArchitecture("qwen3", model_type="qwen3", ollama_pre_tokenizer="qwen2"),
]
