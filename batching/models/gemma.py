"""Gemma 3 and 4: several windowed layers to each full one, and a norm on both sides of every block."""

from collections.abc import Iterable, Iterator
from typing import Any

from batching.errors import ModelError
from batching.layers.specs import (
    AttentionSpec,
    BlockSpec,
    DecoderConfig,
    Heads,
    LayerInputSpec,
    MLPSpec,
    OutputNormSpec,
    ParallelMoESpec,
    RescaleSpec,
)
from batching.models import common
from batching.models.common import FULL, SLIDING, Json

GEMMA4_ROPE = {
    SLIDING: {"rope_type": "default"},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}


def gemma3(config: Json) -> DecoderConfig:
    if config.get("attn_logit_softcapping"):
        raise ModelError("It caps attention scores (attn_logit_softcapping), which Gemma 3 does not.")
    scale = config["query_pre_attn_scalar"] ** -0.5
    heads = {kind: _heads(config, kind, scale, two_way=True) for kind in (FULL, SLIDING)}
    types = common.layer_types(config, SLIDING, config.get("sliding_window_pattern", 6))
    layers = (
        (*_before_experts(config, layer, heads[kind]), OutputNormSpec(f"{layer}.post_feedforward_layernorm"))
        for layer, kind in zip(common.layer_names(config), types, strict=True)
    )
    return _decoder(config, layers, norm_offset=1.0)


def gemma4(config: Json) -> DecoderConfig:
    names, types = common.layer_names(config), [*common.layer_types(config, SLIDING, 6)[:-1], FULL]
    two_way = config.get("use_bidirectional_attention") == "vision"
    heads = {SLIDING: _heads(config, SLIDING, 1.0, two_way), FULL: _heads(config | _full_layers(config), FULL, 1.0)}
    first_borrower = len(names) - config.get("num_kv_shared_layers", 0)
    lenders = {kind: f"{layer}.self_attn" for layer, kind in zip(names[:first_borrower], types, strict=False)}
    input_width, gate = int(config["hidden_size_per_layer_input"]), common.activation(config["hidden_activation"])

    def blocks(index: int) -> Iterator[BlockSpec]:
        layer, kind, borrows = names[index], types[index], index >= first_borrower
        yield from _before_experts(
            config,
            layer,
            heads[kind],
            dequantizing=2 if borrows and config.get("use_double_wide_mlp") else 1,
            value_norm=True,
            keys_as_values=kind == FULL and config.get("attention_k_eq_v", False),
            borrows=lenders[kind] if borrows else None,
        )
        if config.get("enable_moe_block"):
            yield OutputNormSpec(f"{layer}.post_feedforward_layernorm_1")
            width, count, top_k = (
                int(config[key]) for key in ("moe_intermediate_size", "num_experts", "top_k_experts")
            )
            norm, out_norm = f"{layer}.pre_feedforward_layernorm_2", f"{layer}.post_feedforward_layernorm_2"
            yield ParallelMoESpec(layer, norm, width, gate, f"{layer}.router", count, top_k, out_norm=out_norm)
        yield OutputNormSpec(f"{layer}.post_feedforward_layernorm")
        if input_width:
            yield LayerInputSpec(layer, index, input_width, gate)
            yield OutputNormSpec(f"{layer}.post_per_layer_input_norm")
        yield RescaleSpec(f"{layer}.layer_scalar")

    return _decoder(config, map(blocks, range(len(names))), layer_input_width=input_width)


def _full_layers(config: Json) -> Json:
    """What Gemma 4's full layers have in place of the config's values. Files state it in one of two ways."""
    if "per_layer_config" in config:
        return dict(next(iter(config["per_layer_config"].values()), {}))
    kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    return {"head_dim": config.get("global_head_dim", 512)} | ({"num_key_value_heads": kv_heads} if kv_heads else {})


def _heads(config: Json, kind: str, scale: float, two_way: bool = False) -> Heads:
    rope = {"rope_parameters": config.get("rope_parameters", {}).get(kind)}
    if kind == FULL:
        return common.heads({"rope_theta": 1e6} | config | rope, scale=scale, two_way=two_way)
    rope |= {"rope_theta": config.get("rope_local_base_freq"), "rope_scaling": None}
    return common.heads(config | rope, scale=scale, window=common.window(config), two_way=two_way)


def _before_experts(
    config: Json, layer: str, heads: Heads, dequantizing: int = 1, **attention: Any
) -> tuple[BlockSpec, ...]:
    width, gate = int(config["intermediate_size"]) * dequantizing, common.activation(config["hidden_activation"])
    return (
        AttentionSpec(f"{layer}.self_attn", f"{layer}.input_layernorm", heads, head_norm=True, **attention),
        OutputNormSpec(f"{layer}.post_attention_layernorm"),
        MLPSpec(f"{layer}.mlp", f"{layer}.pre_feedforward_layernorm", width, gate),
    )


def _decoder(config: Json, layers: Iterable[Iterable[BlockSpec]], **traits: Any) -> DecoderConfig:
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise ModelError("Its attention looks both ways, so it is an encoder and cannot write text.")
    gain, cap = config["hidden_size"] ** 0.5, config.get("final_logit_softcapping")
    return common.decoder(config, layers, embedding_gain=gain, logit_cap=cap, overflows_float16=True, **traits)
