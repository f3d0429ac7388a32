"""LFM2 and LFM2.5, dense and MoE: gated short convolutions in place of most attention layers."""

from collections.abc import Callable
from dataclasses import replace

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import TensorView
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.errors import ModelError
from batching.layers.recurrent_specs import ShortConvSpec
from batching.layers.specs import BlockSpec, DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel
from batching.models.common import FULL

_CONV = "conv"
_DEFAULTS = {
    "conv_L_cache": 3,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_DENSE_DEFAULTS = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
_MOE_DEFAULTS = {"norm_topk_prob": True, "num_dense_layers": 2, "routed_scaling_factor": 1.0, "use_expert_bias": True}


def build_decoder(config: Json) -> DecoderConfig:
    config = config | {"intermediate_size": _mlp_width(config)}
    return _decoder(config, lambda layer, index: common.mlp(config, layer))


def _mlp_width(config: Json) -> int:
    """Llama's first rule: two thirds of the stated width, rounded up."""
    width = int(config.get("block_ff_dim") or config["intermediate_size"])
    if not config["block_auto_adjust_ff_dim"]:
        return width
    width = int(config["block_ffn_dim_multiplier"] * (2 * width // 3))
    multiple = int(config["block_multiple_of"])
    return -(-width // multiple) * multiple


def build_moe_decoder(config: Json) -> DecoderConfig:
    def feed_forward(layer: str, index: int) -> BlockSpec:
        if index < config["num_dense_layers"]:
            return common.mlp(config, layer)
        return common.moe(
            config,
            layer,
            renormalize=config["norm_topk_prob"],
            scoring="sigmoid",
            choice_bias=f"{layer}.mlp.expert_bias" if config["use_expert_bias"] else "",
            routed_gain=float(config["routed_scaling_factor"]),
        )

    return _decoder(config, feed_forward)


def _decoder(config: Json, feed_forward: Callable[[str, int], BlockSpec]) -> DecoderConfig:
    is_tied = config.get("tie_embedding", config["tie_word_embeddings"])
    config = config | {"rms_norm_eps": config["norm_eps"], "tie_word_embeddings": is_tied}
    heads = common.heads(config)
    layers = []
    for index, (layer, layer_type) in enumerate(zip(common.layer_names(config), _layer_types(config), strict=True)):
        mixer = common.attention(layer, heads, head_norm=True) if layer_type == FULL else _short_conv(config, layer)
        layers.append((mixer, feed_forward(layer, index)))
    return common.decoder(config, layers)


def _layer_types(config: Json) -> list[str]:
    if "full_attn_idxs" in config and not config.get("layer_types"):  # as the first models were published
        return [FULL if index in config["full_attn_idxs"] else _CONV for index in range(config["num_hidden_layers"])]
    return common.layer_types(config, _CONV, period=1)


def _short_conv(config: Json, layer: str) -> ShortConvSpec:
    channels = int(config["hidden_size"])
    return ShortConvSpec(f"{layer}.conv", f"{layer}.input_layernorm", channels, int(config["conv_L_cache"]))


def _training_obstacle(config: Json) -> str:
    return "transformers has other names for its modules"


# GGUF


def gguf_config(gguf: GgufMetadata) -> Json:
    return _gguf_hybrid_config(gguf) | mlp_config(gguf) | {"block_auto_adjust_ff_dim": False}


def gguf_moe_config(gguf: GgufMetadata) -> Json:
    experts = common.deepseek_moe_gguf_config(gguf)
    return _gguf_hybrid_config(gguf) | {
        "num_dense_layers": experts["first_k_dense_replace"],
        "num_experts": experts["n_routed_experts"],
        "use_expert_bias": gguf.has_tensor("exp_probs_b.bias", gguf.num_layers - 1),
        **{key: experts[key] for key in ("intermediate_size", "moe_intermediate_size", "num_experts_per_tok")},
        "routed_scaling_factor": experts["routed_scaling_factor"],
    }


def _gguf_hybrid_config(gguf: GgufMetadata) -> Json:
    if gguf.get("attention.sliding_window"):
        raise ModelError("It is an LFM2 with a sliding window, which only its audio models have. Download another.")
    return {
        "layer_types": [FULL if count else _CONV for count in gguf.per_layer("attention.head_count_kv")],
        "conv_L_cache": gguf["shortconv.l_cache"],
        "norm_eps": gguf["attention.layer_norm_rms_epsilon"],
    }


def _restore(name: str, view: TensorView, config: Json) -> TensorView:
    return replace(view, transform=lambda weight: weight[:, None]) if name.endswith("conv.conv.weight") else view


_GGUF_NAMES = STANDARD_NAMES.extended(
    {
        "shortconv.conv": "conv.conv",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
        "exp_probs_b.bias": "mlp.expert_bias",
    },
    model={"token_embd_norm": "model.norm"},  # which comes last, in spite of its name
)

FAMILY = [
    LanguageModel("lfm2", build_decoder, _DEFAULTS | _DENSE_DEFAULTS, training_obstacle=_training_obstacle),
    LanguageModel("lfm2_moe", build_moe_decoder, _DEFAULTS | _MOE_DEFAULTS, training_obstacle=_training_obstacle),
    GgufArchitecture("lfm2", "lfm2", gguf_config, _GGUF_NAMES, restore=_restore),
    GgufArchitecture("lfm2moe", "lfm2_moe", gguf_moe_config, _GGUF_NAMES, restore=_restore),
]
