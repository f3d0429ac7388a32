"""DeepSeek-V3 and R1: latent attention (MLA), and a MoE with a shared expert after a few dense layers."""

import math

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata, rope_parameters
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.layers.draft_specs import MTPLayer
from batching.layers.latent_specs import LatentAttentionSpec
from batching.layers.specs import BlockSpec, DecoderConfig, Heads
from batching.models import common
from batching.models.base import Json, LanguageModel

_DEFAULTS = {
    "first_k_dense_replace": 3,
    "n_group": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
}
_GGUF_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "attn_kv_b": "self_attn.kv_b_proj",  # in files from before those two
}


def build_decoder(config: Json) -> DecoderConfig:
    dense_layers = range(int(config["first_k_dense_replace"]))
    return latent_decoder(config, [index in dense_layers for index in range(int(config["num_hidden_layers"]))])


def latent_decoder(config: Json, is_dense: list[bool]) -> DecoderConfig:
    """`is_dense` says for each layer whether it has an MLP in place of the MoE."""
    heads = _heads(config)

    def blocks(layer: str, dense: bool) -> tuple[BlockSpec, ...]:
        attention = LatentAttentionSpec(
            f"{layer}.self_attn",
            f"{layer}.input_layernorm",
            heads,
            query_rank=int(config.get("q_lora_rank", 0)),
            content_dim=int(config["qk_nope_head_dim"]),
            value_dim=int(config["v_head_dim"]),
            interleaved_rope=config.get("rope_interleave", True),
        )
        return attention, common.mlp(config, layer) if dense else common.deepseek_moe(config, layer)

    layers = [blocks(layer, dense) for layer, dense in zip(common.layer_names(config), is_dense, strict=True)]
    mtp = f"model.layers.{len(layers)}"
    return common.decoder(config, layers, mtp_layer=MTPLayer(mtp, blocks(mtp, dense=False)))


def _heads(config: Json) -> Heads:
    rotary_dim = int(config["qk_rope_head_dim"])
    scale = (int(config["qk_nope_head_dim"]) + rotary_dim) ** -0.5
    rope = common.rope_parameters(config) | {"partial_rotary_factor": 1.0}
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):  # YaRN's gain, on the content's scores too
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))) ** 2
    return Heads(int(config["num_attention_heads"]), 1, rotary_dim, scale, rope, latent=int(config["kv_lora_rank"]))


def training_obstacle(config: Json) -> str:
    return "its latent attention is served without the kv_b_proj that transformers trains through"


def gguf_config(gguf: GgufMetadata) -> Json:
    """llama.cpp gives this architecture to DeepSeek-V2 and GLM-4.7-Flash too."""
    rope = rope_parameters(gguf)
    if "mscale_all_dim" in rope:  # stored as a tenth, and standing for `mscale` as well
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    rotary_dim = gguf["rope.dimension_count"]
    key_dim = gguf.get("attention.key_length_mla") or gguf["attention.key_length"]
    has_choice_bias = gguf.has_tensor("exp_probs_b.bias", gguf.num_layers - 1)
    if temperature := gguf.get("attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = temperature
        if length := gguf.get("attention.temperature_length"):
            rope["original_max_position_embeddings"] = length
    return {
        **common.deepseek_moe_gguf_config(gguf, default_scoring="sigmoid" if has_choice_bias else "softmax"),
        "rope_parameters": rope,
        "q_lora_rank": gguf.in_features("attn_q_b") if gguf.has_tensor("attn_q_b.weight") else None,
        "kv_lora_rank": gguf["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": key_dim - rotary_dim,
        "v_head_dim": gguf.in_features("attn_output") // gguf.num_heads,
    }


FAMILY = [
    LanguageModel("deepseek_v3", build_decoder, _DEFAULTS, training_obstacle=training_obstacle),
    GgufArchitecture(
        "deepseek2",
        model_type="deepseek_v3",
        config=gguf_config,
        tensor_names=STANDARD_NAMES.extended(common.DEEPSEEK_MOE_NAMES | _GGUF_NAMES),
    ),
]
