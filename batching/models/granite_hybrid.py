"""Granite 4: a Granite whose layers may be Mamba2, and whose experts come with a shared one."""

from dataclasses import replace

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import TensorView, deinterleave_rope
from batching.checkpoint.gguf.metadata import GgufMetadata, moe_config
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.layers.recurrent_specs import Mamba2Spec
from batching.layers.specs import BlockSpec, DecoderConfig
from batching.models import common, granite, mamba2
from batching.models.base import Json, LanguageModel
from batching.models.common import FULL
from batching.models.mamba2 import MAMBA

_DEFAULTS = granite.DEFAULTS | {
    "fused_gate_up": True,  # our own key, as GGUF files store the two apart
    "hidden_act": "silu",
    "mamba_d_conv": 4,
    "mamba_d_state": 256,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
    "num_experts_per_tok": 2,
    "num_local_experts": 8,
    "shared_intermediate_size": 1024,
}


def build_decoder(config: Json) -> DecoderConfig:
    rope = common.rope_parameters(config)
    if config.get("position_embedding_type") != "rope":
        rope["rope_type"] = "none"
    heads = common.heads(config, scale=float(config["attention_multiplier"]), rope=rope)
    stated_types = config.get("layer_types") or [MAMBA] * int(config["num_hidden_layers"])
    stated_types = [mamba2.LEGACY_LAYER_TYPES.get(each, each) for each in stated_types]
    layer_types = common.layer_types(config | {"layer_types": stated_types}, MAMBA, period=1)
    layers = []
    for layer, layer_type in zip(common.layer_names(config), layer_types, strict=True):
        mixer = common.attention(layer, heads) if layer_type == FULL else _mamba(config, layer)
        layers.append((mixer, _feed_forward(config, layer)))
    return granite.decoder(config, layers, overflows_float16=True)


def _mamba(config: Json, layer: str) -> Mamba2Spec:
    heads = int(config["mamba_n_heads"])
    spec = Mamba2Spec(
        f"{layer}.mamba",
        norm=f"{layer}.input_layernorm",
        heads=heads,
        head_dim=round(config["mamba_expand"] * config["hidden_size"]) // heads,
        groups=int(config["mamba_n_groups"]),
        state_dim=int(config["mamba_d_state"]),
        conv_width=int(config["mamba_d_conv"]),
    )
    return mamba2.checked(spec, config, config["hidden_act"])


def _feed_forward(config: Json, layer: str) -> BlockSpec:
    width = int(config["shared_intermediate_size"])
    is_fused = config["fused_gate_up"]
    if not config["num_local_experts"]:
        return common.mlp(config | {"intermediate_size": width}, layer, name=f"{layer}.mlp.shared_mlp", fused=is_fused)
    return common.moe(
        config, layer, shared_width=width, shared_name="shared_mlp", shared_gated=False, shared_fused=is_fused
    )


# GGUF


def gguf_config(gguf: GgufMetadata) -> Json:
    if gguf.get("expert_count"):
        feed_forward = moe_config(gguf, count_key="num_local_experts", width_key="intermediate_size")
        feed_forward["shared_intermediate_size"] = gguf.in_features("ffn_down_shexp")
    else:
        feed_forward = {"num_local_experts": 0, "shared_intermediate_size": gguf.in_features("ffn_down")}
    return {
        **granite.gguf_multipliers(gguf),
        **common.partial_rope_gguf_config(gguf),
        **feed_forward,
        "fused_gate_up": False,
        "layer_types": [MAMBA if gguf.has_tensor("ssm_a", layer) else FULL for layer in range(gguf.num_layers)],
        "position_embedding_type": "rope" if gguf.get("rope.scaling.finetuned", True) else "nope",
        "mamba_d_conv": gguf["ssm.conv_kernel"],
        "mamba_d_state": gguf["ssm.state_size"],
        "mamba_expand": gguf["ssm.inner_size"] / gguf.hidden_size,
        "mamba_n_groups": gguf["ssm.group_count"],
        "mamba_n_heads": gguf["ssm.time_step_rank"],
    }


def _restore(name: str, view: TensorView, config: Json) -> TensorView:
    _, is_in_mamba, own_name = name.partition(".mamba.")
    return mamba2.restore(own_name, view) if is_in_mamba else deinterleave_rope(name, view, config)


_SHARED_MLP_NAMES = {
    f"ffn_{part}{suffix}": f"mlp.shared_mlp.{part}_proj" for part in ("gate", "up", "down") for suffix in ("", "_shexp")
}
_GGUF_NAMES = replace(STANDARD_NAMES.extended(_SHARED_MLP_NAMES), by_layer_type={MAMBA: mamba2.gguf_names("mamba")})

FAMILY = [
    LanguageModel(
        "granitemoehybrid",
        build_decoder,
        _DEFAULTS,
        training_obstacle=lambda config: "transformers has other names for its modules",
    ),
    GgufArchitecture("granitehybrid", "granitemoehybrid", gguf_config, _GGUF_NAMES, restore=_restore),
]
