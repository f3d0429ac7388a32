"""SmolLM3: a Llama in which some layers have no RoPE."""

from functools import cache

from batching.layers.specs import AttentionSpec, DecoderConfig, Heads
from batching.models import common
from batching.models.common import SLIDING, Json
from batching.types.step import NO_WINDOW


def smollm3(config: Json) -> DecoderConfig:
    layers, interval = common.layer_names(config), config.get("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    has_rope = config.get("no_rope_layers") or [(index + 1) % interval for index in range(len(layers))]

    def is_windowed(index: int) -> bool:
        if types := config.get("layer_types"):
            return bool(types[index] == SLIDING)
        return bool(config.get("use_sliding_window")) and not has_rope[index]

    @cache  # layers of one type must share one object
    def heads(rotates: bool, windowed: bool) -> Heads:
        rope = common.rope_parameters(config) | ({} if rotates else {"rope_type": "none"})
        return common.heads(config, rope=rope, window=common.window(config) if windowed else NO_WINDOW)

    def attention(index: int, layer: str) -> AttentionSpec:
        own_heads = heads(bool(has_rope[index]), is_windowed(index))
        return AttentionSpec(f"{layer}.self_attn", f"{layer}.input_layernorm", own_heads)

    blocks = ((attention(index, layer), common.feed_forward(config, layer)) for index, layer in enumerate(layers))
    return common.decoder(config, blocks)
