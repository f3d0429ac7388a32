"""The parts of a Llama-like decoder, read from config.json. A family puts them together and changes what differs."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from batching.errors import ModelError
from batching.layers.specs import SILU, Activation, AttentionSpec, BlockSpec, DecoderConfig, Heads, MLPSpec, MoESpec
from batching.models.base import Json
from batching.types.step import NO_WINDOW

# Values of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"

_ACTIVATIONS = {"silu": SILU, "gelu_pytorch_tanh": Activation("gelu")}
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length"


def decoder(config: Json, layers: Iterable[Iterable[BlockSpec]], **options: Any) -> DecoderConfig:
    """Each layer is a run of blocks. `options` are further fields of DecoderConfig."""
    return DecoderConfig(
        vocab_size=int(config["vocab_size"]),
        hidden=int(config["hidden_size"]),
        layers=tuple(tuple(blocks) for blocks in layers),
        eps=float(config.get("rms_norm_eps", 1e-6)),
        tied_head=config.get("tie_word_embeddings", False),
        native_context=native_context(config),
        stored_dtype=config.get("dtype") or config.get("torch_dtype"),
        **options,
    )


def layer_names(config: Json) -> list[str]:
    return [f"model.layers.{index}" for index in range(int(config["num_hidden_layers"]))]


def layer_types(config: Json, usual_type: str, period: int) -> list[str]:
    """Unless the file lists them, the last layer of every `period` has full attention."""
    count = int(config["num_hidden_layers"])
    types = config.get("layer_types")
    if not types:
        types = [FULL if (index + 1) % period == 0 else usual_type for index in range(count)]
    if len(types) != count or set(types) - {usual_type, FULL}:
        raise ValueError(f"layer_types must be {count} of {usual_type} and {FULL}")
    return list(types)


def heads(config: Json, **changes: Any) -> Heads:
    """Call it once for each type of layer: layers share their RoPE and their attention metadata by this object."""
    count = int(config["num_attention_heads"])
    kv_count = int(config.get("num_key_value_heads", count))
    dim = int(config.get("head_dim") or int(config["hidden_size"]) // count)
    standard = Heads(count, kv_count, dim, scale=dim**-0.5, rope=rope_parameters(config))
    return dataclasses.replace(standard, **changes)


def heads_by_layer_type(config: Json) -> dict[str, Heads]:
    return {FULL: heads(config), SLIDING: heads(config, window=sliding_window(config))}


def sliding_window(config: Json) -> int:
    return int(config.get("sliding_window") or NO_WINDOW)


def attention(layer: str, heads: Heads, **options: Any) -> AttentionSpec:
    """`options` are further fields of AttentionSpec."""
    return AttentionSpec(f"{layer}.self_attn", f"{layer}.input_layernorm", heads, **options)


def mlp(config: Json, layer: str, **changes: Any) -> MLPSpec:
    standard = MLPSpec(
        f"{layer}.mlp",
        norm=f"{layer}.post_attention_layernorm",
        width=int(config["intermediate_size"]),
        activation=activation(config.get("hidden_act", "silu")),
    )
    return dataclasses.replace(standard, **changes)


def moe(config: Json, layer: str, **changes: Any) -> MoESpec:
    standard = MoESpec(
        f"{layer}.mlp",
        norm=f"{layer}.post_attention_layernorm",
        width=int(config.get("moe_intermediate_size") or config["intermediate_size"]),
        activation=activation(config.get("hidden_act", "silu")),
        router=f"{layer}.mlp.gate",
        count=int(config.get("num_local_experts") or config["num_experts"]),
        top_k=int(config["num_experts_per_tok"]),
    )
    return dataclasses.replace(standard, **changes)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(f"Its activation is {name!r}, and not one of {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def rope_parameters(config: Json) -> Json:
    """In transformers' present form, whichever form the file has."""
    present_form = config.get("rope_parameters") or {}
    stated = config.get("rope_scaling") or present_form
    defaults = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": float(present_form.get("rope_theta") or config.get("rope_theta") or 1e4),
        "original_max_position_embeddings": config.get("original_max_position_embeddings") or _stated_context(config),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
    }
    return defaults | {name: value for name, value in stated.items() if value is not None}


def native_context(config: Json) -> int:
    rope = rope_parameters(config)
    context = _stated_context(config)
    if rope["rope_type"] == "yarn":  # users add YaRN to a config without raising its length
        return max(context, int(rope["original_max_position_embeddings"] * rope.get("factor", 1)))
    return context


def longest_context(config: Json) -> int | None:
    """As in vLLM, a linear or dynamic factor multiplies the stated length. Mamba and ALiBi models state none."""
    if not any(config.get(key) for key in _CONTEXT_KEYS):
        return None
    rope = rope_parameters(config)
    factor = rope.get("factor", 1) if rope["rope_type"] in ("linear", "dynamic") else 1
    return int(native_context(config) * max(1, factor))


def _stated_context(config: Json) -> int:
    for key in _CONTEXT_KEYS:
        if config.get(key):
            return int(config[key])
    return 2048
