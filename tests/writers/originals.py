"""Small random models, saved as their publishers save them, for converters to read."""

import json
import shutil

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GemmaTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.tokenization_utils_base import generate_merges

from tests.support.files import ANSWERS, TINY

SIZES = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"max_position_embeddings": 256, "rms_norm_eps": 1e-3}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_num_value_heads": 6}
HYBRID |= {"linear_value_head_dim": 16, "full_attention_interval": 2}
HYBRID |= {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA4 = {"sliding_window": 8, "global_head_dim": 32, "final_logit_softcapping": 3.0, "num_kv_shared_layers": 0}
TWO_KINDS = ["sliding_attention", "full_attention"]

MODELS = {
    "llama": ("llama", {"hidden_size": 64, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": PLAIN}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": PLAIN}),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": YARN
            | {"beta_fast": 2.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "rope_parameters": PLAIN, "bos_token_id": 1, "eos_token_id": 2}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True, "head_dim": 8}),
    "qwen3": ("qwen3", {"rope_parameters": PLAIN}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID_MOE),
    # K-quants need rows of 256.
    "qwen3_5_moe_wide": (
        "qwen3_5_moe_text",
        HYBRID_MOE
        | {"hidden_size": 256, "linear_num_value_heads": 8, "linear_value_head_dim": 32, "linear_key_head_dim": 32}
        | {"initializer_range": 0.07, "tie_word_embeddings": True},
    ),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16, "max_position_embeddings": 131072}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rms_norm_eps": 1e-6},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": TWO_KINDS * 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 384},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": TWO_KINDS, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 64},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 8}
        | {"rope_parameters": YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}},
    ),
}
GEMMA_TURNS = ["<start_of_turn>", "<end_of_turn>"]


def build(name, folder):
    """The model in fp32, with weights that F16 and BF16 both hold exactly, and a function that tokenizes as it does."""
    torch.manual_seed(0)
    model_type, sizes = MODELS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | sizes)).eval()
    for key, tensor in model.state_dict().items():
        if "norm" in key or "scal" in key:
            tensor.uniform_(0.5, 1.5)
        elif "bias" in key or "sinks" in key or "A_log" in key:
            tensor.normal_(std=0.5)
        tensor.copy_(tensor.bfloat16().half())
    packed = _pack_experts(model) if name == "gpt_oss" else {}
    model.save_pretrained(folder)
    if packed:
        edit(folder, {"quantization_config": {"quant_method": "mxfp4"}}, lambda key: not key.endswith("_proj") and key)
        edit(folder, extra=packed)
    return model, _write_tokenizer(name, folder)


def edit(folder, config=None, rename=lambda key: key, extra=None):
    stored = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config(stored) if callable(config) else stored | (config or {})))
    tensors = {
        rename(key): each.clone() for key, each in load_file(folder / "model.safetensors").items() if rename(key)
    }
    save_file(tensors | (extra or {}), folder / "model.safetensors")


def _pack_experts(model):
    packed = {}
    for key, tensor in model.state_dict().items():
        if key.endswith("_proj"):
            experts, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensor.copy_(convert_moe_packed_tensors(blocks, scales))
            packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return packed


def _write_tokenizer(name, folder):
    if not name.startswith(("gemma", "mistral", "mixtral")):
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(TINY / file, folder)
        return None

    gemma = name.startswith("gemma")
    options = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    options |= {"add_dummy_prefix": False, "user_defined_symbols": [*GEMMA_TURNS, "\n"]}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*ANSWERS, *ANSWERS.values()]),
            model_writer=file,
            model_type="bpe",
            vocab_size=384,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **(options if gemma else {}),
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    if not gemma:
        return lambda text: pieces.encode(text, add_bos=True)

    vocabulary = {pieces.id_to_piece(number): number for number in range(384)}
    known = {"mask_token": None, "extra_special_tokens": GEMMA_TURNS, "add_bos_token": True}
    tokenizer = GemmaTokenizer(vocabulary, generate_merges(vocabulary), **known)
    tokenizer.save_pretrained(folder)
    stored = json.loads((folder / "tokenizer_config.json").read_bytes())
    (folder / "tokenizer_config.json").write_text(json.dumps(stored | {"add_bos_token": True}))
    if name == "gemma3":
        (folder / "added_tokens.json").write_text('{"<image_soft_token>": 384}')
        return lambda text: pieces.encode(text, add_bos=True)
    (folder / "tokenizer.model").unlink()
    return tokenizer.encode
