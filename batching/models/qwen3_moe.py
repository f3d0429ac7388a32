"""Qwen3-MoE: a Qwen3 in which some or all MLPs are mixtures of experts."""

from typing import Any

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata, moe_config
from batching.layers.specs import BlockSpec, DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel
from batching.types.step import NO_WINDOW


def build_decoder(config: Json) -> DecoderConfig:
    window = common.sliding_window(config) if config.get("use_sliding_window") else NO_WINDOW
    heads = common.heads(config, window=window)
    layers = [
        (common.attention(layer, heads, head_norm=True), feed_forward(config, layer, index))
        for index, layer in enumerate(common.layer_names(config))
    ]
    return common.decoder(config, layers)


def feed_forward(config: Json, layer: str, index: int, **moe_changes: Any) -> BlockSpec:
    is_sparse = (index + 1) % config.get("decoder_sparse_step", 1) == 0
    if is_sparse and index not in config.get("mlp_only_layers", ()):
        return common.moe(config, layer, renormalize=config.get("norm_topk_prob", False), **moe_changes)
    return common.mlp(config, layer)


def gguf_experts_config(gguf: GgufMetadata) -> Json:
    experts = moe_config(gguf, count_key="num_experts", width_key="moe_intermediate_size")
    return experts | {"norm_topk_prob": gguf.get("norm_top_k_prob", True)}


def gguf_config(gguf: GgufMetadata) -> Json:
    experts = gguf_experts_config(gguf)
    return experts | {"intermediate_size": gguf.get("feed_forward_length") or experts["moe_intermediate_size"]}


FAMILY = [
    LanguageModel("qwen3_moe", build_decoder, defaults={"sliding_window": 4096}),
    GgufArchitecture("qwen3moe", model_type="qwen3_moe", config=gguf_config, ollama_pre_tokenizer="qwen2"),
]
