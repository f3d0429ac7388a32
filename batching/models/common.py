"""The parts of a Llama-like decoder, read from config.json. A family puts them together and changes what differs."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from batching.checkpoint.gguf import metadata
from batching.checkpoint.gguf.metadata import GgufMetadata
from batching.errors import ModelError
from batching.layers.specs import SILU, Activation, AttentionSpec, BlockSpec, DecoderConfig, Heads, MLPSpec, MoESpec
from batching.models.base import Json
from batching.types.step import NO_WINDOW

# Values of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"

# What `deepseek_moe` adds to the standard names of a GGUF file's layers.
DEEPSEEK_MOE_NAMES = {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}

_TOPK_METHODS = "noaux_tc", "group_limited_greedy", "greedy"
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


def deepseek_moe(config: Json, layer: str, **changes: Any) -> MoESpec:
    """The MoE of DeepSeek and of the families that took it over, whose shared expert has no gate."""
    count = int(config["n_routed_experts"])
    scoring = config.get("scoring_func", "sigmoid")
    if scoring not in ("sigmoid", "softmax"):
        raise ModelError(f"Its router's scoring_func is {scoring!r}, and not sigmoid or softmax.")
    method = config.get("topk_method", "noaux_tc")
    if method not in _TOPK_METHODS:
        raise ModelError(f"Its router's topk_method is {method!r}, and not one of {', '.join(_TOPK_METHODS)}.")
    groups = 1 if method == "greedy" else int(config.get("n_group") or 1)
    spec = moe(
        config | {"num_local_experts": count},
        layer,
        renormalize=config.get("norm_topk_prob", True),
        shared_width=int(config.get("n_shared_experts", 0)) * int(config["moe_intermediate_size"]),
        shared_name="shared_experts",
        shared_gated=False,
        scoring=scoring,
        choice_bias=f"{layer}.mlp.gate.e_score_correction_bias" if method == "noaux_tc" else "",
        groups=groups,
        top_groups=min(groups, int(config.get("topk_group") or groups)),
        routed_gain=float(config.get("routed_scaling_factor", 1)),
    )
    group_size = count // groups
    if groups < 1 or count % groups or group_size < 2 or spec.top_groups * group_size < spec.top_k:
        raise ModelError(
            f"Its router cannot choose {spec.top_k} of {count} experts in {spec.top_groups} of {groups} groups."
        )
    return dataclasses.replace(spec, **changes)


def deepseek_moe_gguf_config(gguf: GgufMetadata, default_scoring: str = "sigmoid") -> Json:
    """For a model whose first layers may be dense. The last layer shows the sizes of the experts."""
    last = gguf.num_layers - 1
    width = gguf.in_features("ffn_down_exps", last)
    has_shared_expert = gguf.has_tensor("ffn_down_shexp.weight", last)
    has_bias = gguf.has_tensor("exp_probs_b.bias", last)
    gating = gguf.get("expert_gating_func", 0)
    return {
        "n_routed_experts": gguf["expert_count"],
        "num_experts_per_tok": gguf["expert_used_count"],
        "moe_intermediate_size": width,
        "n_shared_experts": gguf.in_features("ffn_down_shexp", last) // width if has_shared_expert else 0,
        "first_k_dense_replace": gguf.get("leading_dense_block_count", 0),
        "intermediate_size": gguf.in_features("ffn_down") if gguf.has_tensor("ffn_down.weight") else width,
        "scoring_func": {0: default_scoring, 1: "softmax", 2: "sigmoid"}.get(gating, gating),
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy",
        "n_group": gguf.get("expert_group_count") or 1,
        "topk_group": gguf.get("expert_group_used_count") or 1,
        "norm_topk_prob": gguf.get("expert_weights_norm", False),
        "routed_scaling_factor": gguf.get("expert_weights_scale") or 1.0,
    }


def partial_rope_gguf_config(gguf: GgufMetadata) -> Json:
    """For a model whose RoPE may rotate only a part of each head."""
    share = gguf.get("rope.dimension_count", gguf.head_dim) / gguf.head_dim
    return {"rope_parameters": metadata.rope_parameters(gguf) | {"partial_rotary_factor": share}}


def without_causal_lm(config: Json) -> str:
    """The `training_obstacle` of a language model that transformers has only inside its vision model."""
    return "transformers has no text-only model of its family"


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
