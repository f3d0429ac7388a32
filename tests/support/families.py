"""A small random model of each family that has more than attention and a feed-forward block."""

import torch

from tests.support.files import TINY

VOCABULARY, WINDOW = 384, 24
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 320,
    "initializer_range": 0.12,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 5.0, "original_max_position_embeddings": 64}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": WINDOW}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "final_logit_softcapping": 5.0}

CASES = {
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4 with layer inputs and shared caches": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "use_double_wide_mlp": True},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | {"attention_k_eq_v": True}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": WINDOW, "swiglu_limit": 1.5}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "mistral": ("mistral", {"sliding_window": None}),
    "ministral3": ("ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}),
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
# By the type of the text part.
WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_TOWER),
    "gemma3_text": ("gemma3", _TOWER),
    "gemma4_text": ("gemma4", _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "mistral": ("mistral3", _TOWER | {"model_type": "pixtral"}),
    "ministral3": ("mistral3", _TOWER | {"model_type": "pixtral"}),
}


def family_model(folder, case, wrapped=False, dtype=torch.float32, **changes):
    """Written by transformers, and returned as it holds it. No norm, bias or scale has its neutral value."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    model_type, own = CASES[case]
    config = AutoConfig.for_model(model_type, **SIZES | own | changes)
    if wrapped:
        wrapper, tower = WRAPPERS[model_type]
        config = AutoConfig.for_model(wrapper, text_config=config.to_dict(), vision_config=dict(tower))
    model = (AutoModelForImageTextToText if wrapped else AutoModelForCausalLM).from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight") and "gemma4" in case:  # it alone scales the scores
            tensor.uniform_(0.1, 0.3)
        elif "norm" in name or name.endswith(("scale", "scalar")):
            tensor.add_(torch.rand_like(tensor) - 0.5)
        elif name.endswith("A_log"):  # slow decays, so that the state matters
            tensor.uniform_(-5, 0)
        elif name.endswith(("bias", "sinks", "conv1d.weight")):
            tensor.normal_(std=0.5)
    model.to(dtype).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((TINY / name).read_bytes())
    return model.float()
