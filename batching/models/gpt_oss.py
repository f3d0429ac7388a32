"""gpt-oss: alternating windows, attention sinks, and experts with biases."""

from batching.layers.specs import Activation, AttentionSpec, DecoderConfig
from batching.models import common
from batching.models.common import FULL, SLIDING, Json


def gpt_oss(config: Json) -> DecoderConfig:
    heads = {FULL: common.heads(config), SLIDING: common.heads(config, window=common.window(config))}
    gate = Activation("clamped", float(config.get("swiglu_alpha", 1.702)), float(config.get("swiglu_limit", 7)))
    layers = (
        (
            AttentionSpec(f"{layer}.self_attn", f"{layer}.input_layernorm", heads[kind], sinks=True),
            common.experts(config, layer, router=f"{layer}.mlp.router", activation=gate),
        )
        for layer, kind in zip(common.layer_names(config), common.layer_types(config, SLIDING, 2), strict=True)
    )
    return common.decoder(config, layers, overflows_float16=True)
