"""OLMo 2 and 3: a Llama whose norms follow the blocks, with one norm over all queries and one over all keys.

OLMo 3 adds sliding-window layers, and scales the RoPE of the others only.
"""

from collections.abc import Mapping

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config, rope_parameters, sliding_window_config
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.layers.specs import NO_NORM, AttentionSpec, DecoderConfig, Heads, OutputNormSpec
from batching.models import common
from batching.models.base import Json, LanguageModel
from batching.models.common import FULL, SLIDING

_DEFAULTS = {"rms_norm_eps": 1e-5}
_OLMO3_DEFAULTS = _DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096}


def build_decoder(config: Json) -> DecoderConfig:
    return _decoder(config, {FULL: common.heads(config)}, [FULL] * int(config["num_hidden_layers"]))


def build_olmo3_decoder(config: Json) -> DecoderConfig:
    stated = config.get("rope_parameters", {})
    full_rope = stated.get(FULL, stated)
    sliding_rope = stated.get(SLIDING, {"rope_theta": full_rope.get("rope_theta")})
    sliding_config = config | {"rope_parameters": sliding_rope, "rope_scaling": None}
    heads = {
        FULL: common.heads(config | {"rope_parameters": full_rope}),
        SLIDING: common.heads(sliding_config, window=common.sliding_window(config)),
    }
    return _decoder(config, heads, common.layer_types(config, SLIDING, period=4))


def _decoder(config: Json, heads: Mapping[str, Heads], layer_types: list[str]) -> DecoderConfig:
    layers = [
        (
            AttentionSpec(f"{layer}.self_attn", NO_NORM, heads[layer_type], projection_norm=True),
            OutputNormSpec(f"{layer}.post_attention_layernorm"),
            common.mlp(config, layer, norm=NO_NORM),
            OutputNormSpec(f"{layer}.post_feedforward_layernorm"),
        )
        for layer, layer_type in zip(common.layer_names(config), layer_types, strict=True)
    ]
    return common.decoder(config, layers)


def gguf_config(gguf: GgufMetadata) -> Json:
    """OLMo 3's files say olmo2 too."""
    if not gguf.get("attention.sliding_window"):
        return mlp_config(gguf)
    full_rope = rope_parameters(gguf)
    sliding_rope = {"rope_type": "default", "rope_theta": gguf.get("rope.freq_base_swa") or full_rope["rope_theta"]}
    return {
        **mlp_config(gguf),
        **sliding_window_config(gguf, period=4),
        "model_type": "olmo3",
        "rope_parameters": {FULL: full_rope, SLIDING: sliding_rope},
    }


FAMILY = [
    LanguageModel("olmo2", build_decoder, _DEFAULTS),
    LanguageModel("olmo3", build_olmo3_decoder, _OLMO3_DEFAULTS),
    GgufArchitecture(
        "olmo2",
        model_type="olmo2",
        config=gguf_config,
        tensor_names=STANDARD_NAMES.extended({"post_ffw_norm": "post_feedforward_layernorm"}),
    ),
]
