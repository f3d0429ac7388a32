"""GLM-4.5, its Air and GLM-4.6: a Llama with RoPE on half of each head, and DeepSeek's MoE after a few dense layers."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.errors import ModelError
from batching.layers.draft_specs import MTPLayer
from batching.layers.specs import BlockSpec, DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel

_DEFAULTS = {
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
}


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads(config)

    def blocks(layer: str, is_dense: bool) -> tuple[BlockSpec, ...]:
        attention = common.attention(layer, heads, head_norm=config.get("use_qk_norm", False))
        return attention, common.mlp(config, layer) if is_dense else common.deepseek_moe(config, layer)

    names = common.layer_names(config)
    layers = [blocks(layer, index < config["first_k_dense_replace"]) for index, layer in enumerate(names)]
    mtp = f"model.layers.{len(names)}"
    return common.decoder(config, layers, mtp_layer=MTPLayer(mtp, blocks(mtp, is_dense=False)))


def gguf_config(gguf: GgufMetadata) -> Json:
    if any(gguf.get("rope.dimension_sections", ())):
        raise ModelError("It is the text part of GLM-4.5V, whose RoPE is not supported. Download GLM-4.5-Air.")
    return {
        **common.deepseek_moe_gguf_config(gguf),
        **common.partial_rope_gguf_config(gguf),
        "use_qk_norm": gguf.has_tensor("attn_q_norm.weight"),
        "attention_bias": gguf.has_tensor("attn_q.bias") or gguf.has_tensor("attn_qkv.bias"),
    }


FAMILY = [
    LanguageModel("glm4_moe", build_decoder, _DEFAULTS),
    GgufArchitecture(
        "glm4moe",
        model_type="glm4_moe",
        config=gguf_config,
        tensor_names=STANDARD_NAMES.extended(common.DEEPSEEK_MOE_NAMES),
    ),
]
