"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's MoE without M-RoPE, and with the recurrent layers' projections fused."""

from dataclasses import replace

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import TensorView, subtract_one_from_norms
from batching.checkpoint.gguf.metadata import GgufMetadata
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.errors import ModelError
from batching.layers.draft_specs import MTPLayer
from batching.layers.specs import BlockSpec, DecoderConfig
from batching.models import common, qwen3_5, qwen3_moe
from batching.models.base import Json, LanguageModel
from batching.models.common import FULL

_LINEAR = "linear_attention"
_MTP = "mtp.layers.0"
_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True, "num_key_value_heads": 2}


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads(config)
    layer_types = common.layer_types(config, _LINEAR, period=config.get("full_attention_interval", 4))
    shared_width = int(config["shared_expert_intermediate_size"])
    fused_qkvz = not config.get("splits_qkvz")
    layers = []
    for index, layer in enumerate(common.layer_names(config)):
        if layer_types[index] == FULL:
            mixer: BlockSpec = common.attention(layer, heads, head_norm=True, gated=True)
        else:
            mixer = replace(qwen3_5.gated_delta_net(config, layer), fused_qkvz=fused_qkvz, fused_ba=True)
        layers.append((mixer, qwen3_moe.feed_forward(config, layer, index, shared_width=shared_width)))
    mtp_moe = common.moe(config, _MTP, renormalize=config["norm_topk_prob"], shared_width=shared_width)
    mtp_layer = MTPLayer(_MTP, (common.attention(_MTP, heads, head_norm=True, gated=True), mtp_moe))
    return common.decoder(config, layers, norm_offset=1.0, overflows_float16=True, mtp_layer=mtp_layer)


def _training_obstacle(config: Json) -> str | None:
    return "its GGUF file splits in_proj_qkvz. Use the safetensors original" if config.get("splits_qkvz") else None


# GGUF


def gguf_config(gguf: GgufMetadata) -> Json:
    if gguf.get("ssm.v_head_reordered"):
        raise ModelError("Its value heads are in the order of Qwen3.5, and not of Qwen3-Next. Download another file.")
    layers = range(gguf.num_layers)
    return {
        **qwen3_moe.gguf_config(gguf),
        **common.partial_rope_gguf_config(gguf),
        "shared_expert_intermediate_size": gguf.in_features("ffn_down_shexp"),
        "layer_types": [_LINEAR if gguf.has_tensor("ssm_a", layer) else FULL for layer in layers],
        "linear_conv_kernel_dim": gguf["ssm.conv_kernel"],
        "linear_num_key_heads": gguf["ssm.group_count"],
        "linear_key_head_dim": gguf["ssm.state_size"],
        "linear_num_value_heads": gguf["ssm.time_step_rank"],
        "linear_value_head_dim": gguf["ssm.inner_size"] // gguf["ssm.time_step_rank"],
        # A key of ours. Only the converter's first version left the matrix whole.
        "splits_qkvz": any(gguf.has_tensor("attn_gate.weight", layer) for layer in layers),
    }


def _restore(name: str, view: TensorView, config: Json) -> TensorView:
    if name.endswith("conv1d.weight"):
        return replace(view, transform=lambda weight: weight[:, None])
    if name.endswith("A_log"):
        return replace(view, transform=lambda decay: decay.float().neg().log())
    if name.endswith("shared_expert_gate.weight"):
        return replace(view, transform=lambda weight: weight.reshape(1, -1))
    if name.endswith("linear_attn.norm.weight"):
        return view
    return subtract_one_from_norms(name, view, config)


_DELTA_NET_NAMES = qwen3_5.DELTA_NET_NAMES | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}
_GGUF_NAMES = replace(STANDARD_NAMES.extended(qwen3_5.SHARED_EXPERT_NAMES), by_layer_type={_LINEAR: _DELTA_NET_NAMES})

FAMILY = [
    LanguageModel("qwen3_next", build_decoder, _DEFAULTS, training_obstacle=_training_obstacle),
    GgufArchitecture(
        "qwen3next",
        model_type="qwen3_next",
        config=gguf_config,
        tensor_names=_GGUF_NAMES,
        restore=_restore,
        ollama_pre_tokenizer="qwen2",
    ),
]
