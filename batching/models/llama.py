"""Llama, and the families that differ from it by a window, a norm or experts."""

from collections.abc import Callable

from batching.layers.specs import AttentionSpec, BlockSpec, DecoderConfig
from batching.models import common
from batching.models.common import SLIDING, Json


def _decoder(
    config: Json,
    windowed: Callable[[int], bool],
    feed_forward: Callable[[int, str], BlockSpec],
    head_norm: bool = False,
) -> DecoderConfig:
    heads = {False: common.heads(config), True: common.heads(config, window=common.window(config))}
    layers = (
        (
            AttentionSpec(f"{layer}.self_attn", f"{layer}.input_layernorm", heads[windowed(index)], head_norm),
            feed_forward(index, layer),
        )
        for index, layer in enumerate(common.layer_names(config))
    )
    return common.decoder(config, layers)


def llama(config: Json) -> DecoderConfig:
    return mistral(config | {"sliding_window": None})


def mistral(config: Json) -> DecoderConfig:
    return _decoder(config, lambda index: True, lambda index, layer: common.feed_forward(config, layer))


def mixtral(config: Json) -> DecoderConfig:
    return _decoder(config, lambda index: True, lambda index, layer: common.experts(config, layer))


def qwen2(config: Json, head_norm: bool = False) -> DecoderConfig:
    def windowed(index: int) -> bool:
        types = config.get("layer_types")
        listed: bool = types[index] == SLIDING if types else index >= config.get("max_window_layers", 28)
        return listed and bool(config.get("use_sliding_window"))

    return _decoder(config, windowed, lambda index, layer: common.feed_forward(config, layer), head_norm)


def qwen3(config: Json) -> DecoderConfig:
    return qwen2(config, head_norm=True)


def qwen3_moe(config: Json) -> DecoderConfig:
    def feed_forward(index: int, layer: str) -> BlockSpec:
        if index in config.get("mlp_only_layers", ()) or (index + 1) % config.get("decoder_sparse_step", 1):
            return common.feed_forward(config, layer)
        return common.experts(config, layer, renormalize=config.get("norm_topk_prob", False))

    return _decoder(config, lambda index: bool(config.get("use_sliding_window")), feed_forward, head_norm=True)
