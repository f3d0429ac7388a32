"""Qwen3.5: Gated DeltaNet layers between layers of gated attention."""

from collections.abc import Callable

from batching.layers.specs import AttentionSpec, BlockSpec, DecoderConfig, GatedDeltaNetSpec
from batching.models import common
from batching.models.common import FULL, Json

_DELTA_KEYS = "num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim"


def qwen3_5(config: Json, feed_forward: Callable[[Json, str], BlockSpec] = common.feed_forward) -> DecoderConfig:
    # Its RoPE has sections for time, height and width, which all hold the position of a text token.
    heads = common.heads(config, rope={"mrope_section": [11, 11, 10]} | common.rope_parameters(config))

    def mixer(layer: str, kind: str) -> BlockSpec:
        norm = f"{layer}.input_layernorm"
        if kind == FULL:
            return AttentionSpec(f"{layer}.self_attn", norm, heads, head_norm=True, gated=True)
        return GatedDeltaNetSpec(f"{layer}.linear_attn", norm, *(int(config[f"linear_{key}"]) for key in _DELTA_KEYS))

    types = common.layer_types(config, "linear_attention", config.get("full_attention_interval", 4))
    layers = zip(common.layer_names(config), types, strict=True)
    blocks = ((mixer(layer, kind), feed_forward(config, layer)) for layer, kind in layers)
    return common.decoder(config, blocks, norm_offset=1.0, overflows_float16=True)


def qwen3_5_moe(config: Json) -> DecoderConfig:
    shared_width = int(config["shared_expert_intermediate_size"])
    return qwen3_5(config, lambda config, layer: common.experts(config, layer, shared_width=shared_width))
