"""Qwen2 and Qwen2.5: a Llama whose later layers may have a sliding window. Their biases are found in the files."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.layers.specs import DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel
from batching.models.common import FULL, SLIDING


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads_by_layer_type(config)
    layers = []
    for index, layer in enumerate(common.layer_names(config)):
        attention = common.attention(layer, heads[layer_type(config, index)])
        layers.append((attention, common.mlp(config, layer)))
    return common.decoder(config, layers)


def layer_type(config: Json, index: int) -> str:
    if listed := config.get("layer_types"):
        is_sliding = listed[index] == SLIDING
    else:
        is_sliding = index >= config.get("max_window_layers", 28)
    return SLIDING if is_sliding and config.get("use_sliding_window") else FULL


FAMILY = [
    LanguageModel("qwen2", build_decoder, defaults={"sliding_window": 4096}),
    GgufArchitecture("qwen2", model_type="qwen2", ollama_pre_tokenizer="qwen2"),
]
