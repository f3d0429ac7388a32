"""The names that transformers has for a GGUF file's tensors."""

import re

_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A key without a suffix stands for a weight and its bias. Names with a + are fused, and the checkpoint splits them.
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_qkv": "self_attn.q+k+v",
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_up_exps": "mlp.experts.gate+up",
    "ffn_gate_inp": "mlp.gate",
}
_SHARED_EXPERT = {
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_RECURRENT = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.qkv+z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.b+a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_OF_FAMILY = {
    "qwen3_5_moe_text": _SHARED_EXPERT,
    "gpt_oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        **_GEMMA,
        **{stored: name.removeprefix("mlp.") for stored, name in _LAYER.items() if stored.endswith("_exps")},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
}
_TABLES = {"token_embd": "embeddings.word_embeddings", "token_types": "embeddings.token_type_embeddings"}
# Each encoder's names outside its layers, the path to those, and its names in them.
_ENCODERS = {
    "bert": (
        _TABLES | {"position_embd": "embeddings.position_embeddings", "token_embd_norm": "embeddings.LayerNorm"},
        "encoder.layer",
        {
            **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
    ),
    "nomic_bert": (
        _TABLES | {"token_embd_norm": "emb_ln"},
        "encoder.layers",
        {
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "ffn_up": "mlp.fc11",
            "ffn_gate": "mlp.fc12",
            "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
    ),
}
# Vision and audio towers, their projectors, and draft layers; the RoPE divisors go into the config.
_LEFT_OUT = re.compile(r"(v|a|mm|mtp|model\.vision_tower|rope_freqs)\.")
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.*)")


def is_language_model(stored: str, layers: int) -> bool:
    """Draft layers may also follow the model's own."""
    in_layer = _IN_LAYER.fullmatch(stored)
    return int(in_layer[1]) < layers if in_layer else not _LEFT_OUT.match(stored)


def translate(stored: str, model_type: str, layer_types: list[str]) -> str | None:
    """None for a tensor that has no place in the model."""
    decoder = _MODEL, "model.layers", _LAYER | _OF_FAMILY.get(model_type, {})
    prefix, (table, layers, of_layer) = "", _ENCODERS.get(model_type, decoder)
    if in_layer := _IN_LAYER.fullmatch(stored):
        layer, stored = int(in_layer[1]), in_layer[2]
        prefix, table = f"{layers}.{layer}.", of_layer
        if layer_types[layer : layer + 1] == ["linear_attention"]:
            table = table | _RECURRENT
    if stored in table:
        return prefix + table[stored]
    stem, _, suffix = stored.rpartition(".")
    return f"{prefix}{table[stem]}.{suffix}" if stem in table and suffix in ("weight", "bias") else None
