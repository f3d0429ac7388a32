"""Files in Ollama's store leave out or rename some of what llama.cpp's have. This gives them llama.cpp's header."""

import re
from typing import Any

from batching.checkpoint.gguf.header import Header

# Without the architecture in front.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
# Ollama's engine knows these by the architecture, so its files say `default`.
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "mistral3": "tekken", "qwen2": "qwen2", "qwen3": "qwen2", "qwen3moe": "qwen2"}
_OLLAMAS_GEMMA3 = {"gemma3.mm.tokens_per_image", "gemma3.vision.block_count", "gemma3.rope.local.freq_base"}


def standardize(header: Header) -> Header:
    metadata, renames = dict(header.metadata), _TENSORS
    architecture = metadata.get("general.architecture")
    if architecture == "gptoss":
        metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
        metadata["general.architecture"] = architecture = "gpt-oss"
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        if not metadata.get(original := "gpt-oss.rope.scaling.original_context_length"):
            metadata[original] = int(metadata["gpt-oss.context_length"] / metadata["gpt-oss.rope.scaling.factor"])
        renames = renames | {r"\.ffn_norm\.": ".post_attention_norm."}
    for theirs, usual in _KEYS.items():
        if f"{architecture}.{theirs}" in metadata:
            metadata.setdefault(f"{architecture}.{usual}", metadata[f"{architecture}.{theirs}"])
    if architecture == "gemma3":
        _correct_gemma3(metadata)

    if metadata.get("tokenizer.ggml.pre") == "gemma4":
        metadata["tokenizer.ggml.model"] = "gemma4"
    elif metadata.get("tokenizer.ggml.pre", "default") == "default":
        is_llama3 = "<|start_header_id|>" in metadata.get("tokenizer.ggml.tokens", ())
        metadata["tokenizer.ggml.pre"] = "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(str(architecture), "default")

    tensors = header.tensors
    for pattern, usual in renames.items():
        tensors = {re.sub(pattern, usual, name): stored for name, stored in tensors.items()}
    return Header(metadata, tensors)


def _correct_gemma3(metadata: dict[str, Any]) -> None:
    if not _OLLAMAS_GEMMA3 & metadata.keys() and "gemma3.attention.layer_norm_rms_epsilon" in metadata:
        return  # llama.cpp wrote it
    if not 0 < metadata.get("gemma3.attention.sliding_window", 0) < metadata.get("gemma3.context_length", 0):
        return  # not one of Google's models
    if metadata["gemma3.context_length"] >= 131072:  # 4B and up, whose stretched RoPE goes unrecorded
        metadata.setdefault("gemma3.rope.scaling.type", "linear")
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if metadata.get("gemma3.block_count") == 26:  # 1B was published with a cap that the model does not have
        metadata.pop("gemma3.final_logit_softcapping", None)
