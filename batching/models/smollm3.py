"""SmolLM3: a Llama in which some layers have no RoPE."""

from functools import cache

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import deinterleave_rope
from batching.layers.specs import DecoderConfig, Heads
from batching.models import common
from batching.models.base import Json, LanguageModel
from batching.models.common import SLIDING
from batching.types.step import NO_WINDOW

_DEFAULTS = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


def build_decoder(config: Json) -> DecoderConfig:
    @cache  # layers of one type must share one object
    def heads(has_rope: bool, is_sliding: bool) -> Heads:
        rope = common.rope_parameters(config)
        if not has_rope:
            rope["rope_type"] = "none"
        return common.heads(config, rope=rope, window=common.sliding_window(config) if is_sliding else NO_WINDOW)

    layers = []
    for index, layer in enumerate(common.layer_names(config)):
        layer_heads = heads(_has_rope(config, index), _is_sliding(config, index))
        layers.append((common.attention(layer, layer_heads), common.mlp(config, layer)))
    return common.decoder(config, layers)


def _has_rope(config: Json, index: int) -> bool:
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    if listed := config.get("no_rope_layers"):
        return bool(listed[index])
    return bool((index + 1) % config.get("no_rope_layer_interval", 4))


def _is_sliding(config: Json, index: int) -> bool:
    if layer_types := config.get("layer_types"):
        return bool(layer_types[index] == SLIDING)
    return bool(config.get("use_sliding_window")) and not _has_rope(config, index)


FAMILY = [
    LanguageModel("smollm3", build_decoder, _DEFAULTS),
    GgufArchitecture("smollm3", model_type="smollm3", restore=deinterleave_rope),
]
