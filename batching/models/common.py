"""What the families read from config.json in the same way."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from batching.errors import ModelError
from batching.layers.specs import SILU, Activation, BlockSpec, DecoderConfig, Heads, MLPSpec, MoESpec
from batching.types.step import NO_WINDOW

Json = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"silu": SILU, "gelu_pytorch_tanh": Activation("gelu")}
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length"


def rope_parameters(config: Json) -> Json:
    """In transformers' present form, whichever form the file has."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": float((config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta") or 1e4),
        "original_max_position_embeddings": config.get("original_max_position_embeddings") or _stated_context(config),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        **{name: value for name, value in given.items() if value is not None},
    }


def _stated_context(config: Json) -> int:
    return int(next(filter(None, map(config.get, _CONTEXT_KEYS)), 2048))


def native_context(config: Json) -> int:
    rope, context = rope_parameters(config), _stated_context(config)
    if rope["rope_type"] == "yarn":  # users add YaRN to a config without raising its length
        return max(context, int(rope["original_max_position_embeddings"] * rope.get("factor", 1)))
    return context


def longest_context(config: Json) -> int | None:
    """As in vLLM, a linear or dynamic factor multiplies the stated length. Mamba and ALiBi models state none."""
    if not any(map(config.get, _CONTEXT_KEYS)):
        return None
    rope = rope_parameters(config)
    factor = rope.get("factor", 1) if rope["rope_type"] in ("linear", "dynamic") else 1
    return int(native_context(config) * max(1, factor))


def layer_names(config: Json) -> list[str]:
    return [f"model.layers.{index}" for index in range(int(config["num_hidden_layers"]))]


def layer_types(config: Json, usual: str, period: int) -> list[str]:
    """Unless the file lists them, the last layer of every `period` has full attention."""
    count = len(layer_names(config))
    types = config.get("layer_types") or [usual if (index + 1) % period else FULL for index in range(count)]
    if len(types) != count or set(types) - {usual, FULL}:
        raise ValueError(f"layer_types must be {count} of {usual} and {FULL}")
    return list(types)


def heads(config: Json, **changes: Any) -> Heads:
    count = int(config["num_attention_heads"])
    dim = int(config.get("head_dim") or int(config["hidden_size"]) // count)
    made = Heads(count, int(config.get("num_key_value_heads", count)), dim, dim**-0.5, rope_parameters(config))
    return dataclasses.replace(made, **changes)


def window(config: Json) -> int:
    return int(config.get("sliding_window") or NO_WINDOW)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(f"Its activation is {name!r}, and not one of {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def feed_forward(config: Json, layer: str) -> MLPSpec:
    width, gate = int(config["intermediate_size"]), activation(config.get("hidden_act", "silu"))
    return MLPSpec(f"{layer}.mlp", f"{layer}.post_attention_layernorm", width, gate)


def experts(config: Json, layer: str, **changes: Any) -> MoESpec:
    made = MoESpec(
        f"{layer}.mlp",
        f"{layer}.post_attention_layernorm",
        int(config.get("moe_intermediate_size") or config["intermediate_size"]),
        activation(config.get("hidden_act", "silu")),
        router=f"{layer}.mlp.gate",
        count=int(config.get("num_local_experts") or config["num_experts"]),
        top_k=int(config["num_experts_per_tok"]),
    )
    return dataclasses.replace(made, **changes)


def decoder(config: Json, layers: Iterable[Iterable[BlockSpec]], **traits: Any) -> DecoderConfig:
    return DecoderConfig(
        vocabulary=int(config["vocab_size"]),
        hidden=int(config["hidden_size"]),
        layers=tuple(map(tuple, layers)),
        eps=float(config.get("rms_norm_eps", 1e-6)),
        tied_head=config.get("tie_word_embeddings", False),
        native_context=native_context(config),
        stored_dtype=config.get("dtype") or config.get("torch_dtype"),
        **traits,
    )
