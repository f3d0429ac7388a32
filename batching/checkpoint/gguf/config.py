"""The config.json that a GGUF file was made from. Sizes come from its tensors wherever writers differ on the keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

from batching.checkpoint.gguf.header import Header
from batching.errors import ModelError
from batching.registry.embedder import plain_embedder
from batching.types.model import Pooling

Json = dict[str, Any]
ORIGINAL = "Download the safetensors original instead, which runs through transformers."
_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "first", 3: "last"}
# Not yarn_attn_factor, which llama.cpp ignores too: converters write both a gain and a multiplier of the gain to it.
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
}


class _File:
    def __init__(self, header: Header) -> None:
        self.tensors, self._metadata = header.tensors, header.metadata
        self._prefix = f"{header.metadata['general.architecture']}."
        self.layers = range(self["block_count"] - self.get("nextn_predict_layers", 0))
        if len(self.layers) > len(self.tensors):
            raise ValueError(f"{len(self.layers)} layers, but {len(self.tensors)} tensors")
        self.hidden, self.heads = self["embedding_length"], self.largest("attention.head_count")
        self.head_dim = self.get("attention.key_length") or self.hidden // self.heads

    def __getitem__(self, key: str) -> Any:
        return self._metadata[self._prefix + key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(self._prefix + key, default)

    def each_layer(self, key: str) -> tuple[Any, ...]:
        return self[key] if isinstance(self[key], tuple) else (self[key],) * len(self.layers)

    def largest(self, key: str) -> Any:
        return max(self.each_layer(key))

    def has(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.tensors

    def inputs(self, name: str, layer: int = 0) -> int:
        return self.tensors[f"blk.{layer}.{name}.weight"].shape[-1]

    def rope_divisors(self) -> list[float]:
        stored = self.tensors["rope_freqs.weight"]
        if stored.type_name != "F32":
            raise ValueError(f"rope_freqs.weight is {stored.type_name}")
        return list(memoryview(stored.read()).cast("f"))


def _rope(file: _File, default_theta: float = 1e4) -> Json:
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base") or default_theta}
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear") or 1
    kind = file.get("rope.scaling.type") or "linear"
    if file.get("rope.scaling.attn_factor", 1) != 1:  # llama.cpp applies this one, which comes with LongRoPE
        raise ModelError(
            f"Its RoPE has a gain (rope.scaling.attn_factor), which is not read from GGUF files. {ORIGINAL}"
        )
    if kind in ("none", "default") or (kind == "linear" and factor == 1):
        divided = "rope_freqs.weight" in file.tensors
        return rope | {"rope_type": "divided", "divisors": file.rope_divisors()} if divided else rope
    if kind not in ("linear", "yarn") or "rope_freqs.weight" in file.tensors:
        raise ModelError(f"Its kind of RoPE scaling, {kind}, is not read from GGUF files. {ORIGINAL}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= {"original_max_position_embeddings": file["context_length"]}
        rope |= {name: value for key, name in _YARN.items() if (value := file.get(f"rope.scaling.{key}"))}
        rope |= {"truncate": file.get("rope.scaling.yarn_truncate", True)}
        rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
    return rope


def _windows(file: _File, period: int) -> Json:
    window, pattern = file.get("attention.sliding_window"), file.get("attention.sliding_window_pattern") or period
    slides = pattern if isinstance(pattern, tuple) else [(layer + 1) % pattern for layer in file.layers]
    types = ["sliding_attention" if window and slides[layer] else "full_attention" for layer in file.layers]
    return {"sliding_window": window or None, "layer_types": types}


def _dense(file: _File, model_type: str) -> Json:
    return {"model_type": model_type, "intermediate_size": file.inputs("ffn_down")}


def _experts(file: _File, model_type: str, count: str, width: str, used: str = "num_experts_per_tok") -> Json:
    sizes = {count: file["expert_count"], used: file["expert_used_count"], width: file.inputs("ffn_down_exps")}
    return {"model_type": model_type, **sizes}


def _llama(file: _File) -> Json:
    """Mistral's files say llama too, and record no window."""
    if file.get("expert_count"):
        return _experts(file, "mixtral", "num_local_experts", "intermediate_size") | {"sliding_window": None}
    return _dense(file, "llama")


def _mistral3(file: _File) -> Json:
    if beta := file.get("attention.temperature_scale"):
        rope = _rope(file) | {"llama_4_scaling_beta": beta}
        return _dense(file, "ministral3") | {"sliding_window": None, "rope_parameters": rope}
    return _llama(file) if file.get("expert_count") else _dense(file, "mistral") | {"sliding_window": None}


def _qwen_experts(file: _File, model_type: str) -> Json:
    experts = _experts(file, model_type, "num_experts", "moe_intermediate_size")
    return experts | {"norm_topk_prob": file.get("norm_top_k_prob", True)}


def _qwen3_moe(file: _File) -> Json:
    config = _qwen_experts(file, "qwen3_moe")
    return config | {"intermediate_size": file.get("feed_forward_length") or config["moe_intermediate_size"]}


def _hybrid(file: _File) -> Json:
    if not file.get("ssm.v_head_reordered", True):
        raise ModelError("Its value heads are in an order that no converter writes. Download another file.")
    turned = {"partial_rotary_factor": file["rope.dimension_count"] / file.head_dim}
    sections = file.get("rope.dimension_sections")
    return {
        "layer_types": ["linear_attention" if file.has(layer, "ssm_a") else "full_attention" for layer in file.layers],
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_value_heads": file["ssm.time_step_rank"],
        "linear_value_head_dim": file["ssm.inner_size"] // file["ssm.time_step_rank"],
        "rope_parameters": _rope(file) | turned | ({"mrope_section": list(sections[:3])} if sections else {}),
    }


def _hybrid_moe(file: _File) -> Json:
    shared = {"shared_expert_intermediate_size": file.inputs("ffn_down_shexp")}
    return _qwen_experts(file, "qwen3_5_moe_text") | shared | _hybrid(file)


def _gemma(file: _File, model_type: str, full_rope: Json) -> Json:
    sliding_rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa") or 1e4}
    return {
        **_dense(file, model_type),
        **_windows(file, 6),
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
    }


def _gemma3(file: _File) -> Json:
    # No key records this. The 27B, with 62 layers, is the one model that differs.
    scalar = file.hidden // file.heads if len(file.layers) == 62 else file.head_dim
    return _gemma(file, "gemma3_text", _rope(file, 1e6)) | {"query_pre_attn_scalar": scalar}


def _gemma4(file: _File) -> Json:
    divisors = file.rope_divisors()  # a huge one stands for a pair that does not turn
    rope = {"rope_type": "proportional", "rope_theta": file.get("rope.freq_base") or 1e6}
    config = _gemma(file, "gemma4_text", rope | {"partial_rotary_factor": divisors.count(1) / len(divisors)})
    sliding, full = (config["layer_types"].index(f"{kind}_attention") for kind in ("sliding", "full"))
    kv_heads = file.each_layer("attention.head_count_kv")
    config |= {
        "head_dim": file["attention.key_length_swa"],
        "global_head_dim": file.head_dim,
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": file.has(full, "attn_k.weight") and not file.has(full, "attn_v.weight"),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": file.inputs("ffn_down", file.layers[-1]) != config["intermediate_size"],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": file.has(0, "ffn_gate_inp.weight"),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = file.tensors["per_layer_token_embd.weight"].shape[0]
    else:  # No key records this. Only the small models, which have such inputs, read an image one way.
        config["use_bidirectional_attention"] = "vision"
    if config["enable_moe_block"]:
        config |= _experts(file, "gemma4_text", "num_experts", "moe_intermediate_size", "top_k_experts")
    return config


def _gpt_oss(file: _File) -> Json:
    rope = _rope(file) | {"truncate": file.get("rope.scaling.yarn_truncate", False)}  # older files lack the key
    experts = _experts(file, "gpt_oss", "num_local_experts", "intermediate_size")
    return experts | _windows(file, 2) | {"rope_parameters": rope}


def _bert(file: _File, model_type: str) -> Json:
    """RoBERTa's files say bert too, and have lost the two positions that it skips."""
    types = file.tensors["token_types.weight"].shape
    return _dense(file, model_type) | {
        "layer_norm_eps": file["attention.layer_norm_epsilon"],
        "type_vocab_size": types[0] if len(types) > 1 else 1,
        "dtype": "float16",
    }


def _embedder(file: _File, is_encoder: bool) -> Json:
    kind = file.get("pooling_type", 0)
    if not is_encoder and not file.get("attention.causal", True):
        raise ModelError(f"Its attention looks both ways, which only BERT's and nomic-bert's may in GGUF. {ORIGINAL}")
    if kind not in _POOLINGS and (is_encoder or kind > 0):
        raise ModelError(f"Its pooling_type, {kind}, is that of a ranking model or of none. Download another model.")
    return {"embedder": plain_embedder(_POOLINGS[kind])} if kind > 0 else {}


_ENCODERS = {"bert": "bert", "nomic-bert": "nomic_bert"}
ARCHITECTURES: dict[str, Callable[[_File], Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": lambda file: _dense(file, "smollm3"),
    "qwen2": lambda file: _dense(file, "qwen2"),
    "qwen3": lambda file: _dense(file, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": lambda file: _dense(file, "qwen3_5_text") | _hybrid(file),
    "qwen35moe": _hybrid_moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    **{name: partial(_bert, model_type=model_type) for name, model_type in _ENCODERS.items()},
}


def build_config(header: Header) -> Json:
    file = _File(header)
    grouped = file.get("attention.head_count_kv")
    has_halves = any(stored.type_name == "F16" for name, stored in file.tensors.items() if name.startswith("blk."))
    config = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file.hidden,
        "num_hidden_layers": len(file.layers),
        "num_attention_heads": file.heads,
        # Ollama lists a hybrid's for each layer, with zeros for the recurrent ones.
        "num_key_value_heads": file.largest("attention.head_count_kv") if grouped else file.heads,
        "head_dim": file.head_dim,
        "max_position_embeddings": file["context_length"],
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon") or 1e-6,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "rope_parameters": _rope(file),
        "dtype": "float16" if has_halves else "bfloat16",
    }
    architecture = header.metadata["general.architecture"]
    return config | _embedder(file, architecture in _ENCODERS) | ARCHITECTURES[architecture](file)
