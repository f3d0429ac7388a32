"""Gemma 4: a Gemma 3 that may have KV sharing between layers, per-layer embeddings, and experts beside each MLP."""

from collections.abc import Mapping
from typing import Any

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import split_qkv
from batching.checkpoint.gguf.metadata import GgufMetadata, moe_config
from batching.checkpoint.gguf.names import TensorNames
from batching.layers.specs import (
    BlockSpec,
    DecoderConfig,
    Heads,
    LayerInputSpec,
    OutputNormSpec,
    ParallelMoESpec,
    RescaleSpec,
)
from batching.models import common, gemma3
from batching.models.base import Json, LanguageModel, VisionLanguageModel
from batching.models.common import FULL, SLIDING
from batching.vision.checkpoint.gguf_spec import GgufTower, TowerMetadata
from batching.vision.checkpoint.stored import Conversion
from batching.vision.spec import ImageLayout, TowerSpec

_SHARED_DEFAULTS = gemma3.SHARED_DEFAULTS | {
    "vocab_size": 262144,
    "rope_parameters": {
        SLIDING: {"rope_type": "default"},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
}
DEFAULTS = _SHARED_DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
UNIFIED_DEFAULTS = _SHARED_DEFAULTS | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
_TRAINED_IMAGE_TOKENS = 70, 140, 280, 560, 1120


def build_decoder(config: Json) -> DecoderConfig:
    names = common.layer_names(config)
    layer_types = read_layer_types(config)
    heads = heads_by_layer_type(config)
    # The last layers have no KV cache. Each reads that of the last layer of its type that has one.
    first_sharing = len(names) - config.get("num_kv_shared_layers", 0)
    kv_sources = {
        layer_type: f"{layer}.self_attn" for layer, layer_type in zip(names[:first_sharing], layer_types, strict=False)
    }
    layers = []
    for index, layer in enumerate(names):
        layer_type = layer_types[index]
        kv_source = kv_sources[layer_type] if index >= first_sharing else None
        layers.append(layer_blocks(config, layer, index, layer_type, heads[layer_type], kv_source))
    return gemma3.decoder(config, layers, layer_input_width=int(config["hidden_size_per_layer_input"]))


def read_layer_types(config: Json) -> list[str]:
    return [*common.layer_types(config, SLIDING, period=6)[:-1], FULL]


def heads_by_layer_type(config: Json) -> dict[str, Heads]:
    bidirectional = config.get("use_bidirectional_attention") == "vision"
    return {
        SLIDING: gemma3.sliding_heads(config, scale=1.0, bidirectional=bidirectional),
        FULL: gemma3.full_heads(config | _full_layer_overrides(config), scale=1.0),
    }


def _full_layer_overrides(config: Json) -> Json:
    """What the full-attention layers have in place of the config's values. Files state it in one of two ways."""
    if "per_layer_config" in config:
        return dict(next(iter(config["per_layer_config"].values()), {}))
    overrides = {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = config["num_global_key_value_heads"]
    return overrides


def layer_blocks(
    config: Json, layer: str, index: int, layer_type: str, heads: Heads, kv_source: str | None
) -> list[BlockSpec]:
    keys_as_values = layer_type == FULL and config.get("attention_k_eq_v", False)
    mlp_width = int(config["intermediate_size"])
    if kv_source and config.get("use_double_wide_mlp"):
        mlp_width *= 2
    blocks = [
        common.attention(
            layer, heads, head_norm=True, value_norm=True, keys_as_values=keys_as_values, kv_shared_with=kv_source
        ),
        OutputNormSpec(f"{layer}.post_attention_layernorm"),
        gemma3.mlp(config, layer, mlp_width),
    ]
    if config.get("enable_moe_block"):
        blocks += [OutputNormSpec(f"{layer}.post_feedforward_layernorm_1"), _moe(config, layer)]
    blocks.append(OutputNormSpec(f"{layer}.post_feedforward_layernorm"))
    if input_width := int(config["hidden_size_per_layer_input"]):
        blocks.append(LayerInputSpec(layer, index, input_width, common.activation(config["hidden_activation"])))
        blocks.append(OutputNormSpec(f"{layer}.post_per_layer_input_norm"))
    blocks.append(RescaleSpec(f"{layer}.layer_scalar"))
    return blocks


def _moe(config: Json, layer: str) -> ParallelMoESpec:
    return ParallelMoESpec(
        layer,
        norm=f"{layer}.pre_feedforward_layernorm_2",
        width=int(config["moe_intermediate_size"]),
        activation=common.activation(config["hidden_activation"]),
        router=f"{layer}.router",
        count=int(config["num_experts"]),
        top_k=int(config["top_k_experts"]),
        out_norm=f"{layer}.post_feedforward_layernorm_2",
    )


# GGUF


def gguf_config(gguf: GgufMetadata) -> Json:
    divisors = gguf.rope_divisors()  # a huge one stands for a pair that is not rotated
    full_rope = {
        "rope_type": "proportional",
        "rope_theta": gguf.get("rope.freq_base") or 1e6,
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    config = gemma3.shared_gguf_config(gguf, full_rope)
    sliding_layer = config["layer_types"].index(SLIDING)
    full_layer = config["layer_types"].index(FULL)
    kv_heads = gguf.per_layer("attention.head_count_kv")
    has_keys = gguf.has_tensor("attn_k.weight", full_layer)
    has_values = gguf.has_tensor("attn_v.weight", full_layer)
    config |= {
        "head_dim": gguf["attention.key_length_swa"],
        "global_head_dim": gguf.head_dim,
        "num_key_value_heads": kv_heads[sliding_layer],
        "num_global_key_value_heads": kv_heads[full_layer],
        "attention_k_eq_v": has_keys and not has_values,
        "num_kv_shared_layers": gguf.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": gguf.in_features("ffn_down", gguf.num_layers - 1) != config["intermediate_size"],
        "hidden_size_per_layer_input": gguf.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": gguf.has_tensor("ffn_gate_inp.weight"),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = gguf.tensors["per_layer_token_embd.weight"].shape[0]
    else:  # No key records this. Only the small models, which have per-layer embeddings, read an image causally.
        config["use_bidirectional_attention"] = "vision"
    if config["enable_moe_block"]:
        config |= moe_config(gguf, "num_experts", "moe_intermediate_size", top_k_key="top_k_experts")
    return config


def _split_qkv(outputs: range, config: Json, layer: int) -> dict[str, range]:
    if config["layer_types"][layer] == FULL:
        sizes = {"num_key_value_heads": config["num_global_key_value_heads"], "head_dim": config["global_head_dim"]}
        config = config | sizes
    return split_qkv(outputs, config, layer)


def fix_metadata(metadata: Json) -> None:
    """Ollama's files name the tokenizer under another key, and do not say that it adds no space."""
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    if metadata.get("tokenizer.ggml.pre") == "gemma4":
        metadata["tokenizer.ggml.model"] = "gemma4"


GGUF_NAMES = gemma3.GGUF_NAMES.extended(
    model={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    layer={
        "ffn_gate_exps": "experts.gate_proj",
        "ffn_up_exps": "experts.up_proj",
        "ffn_down_exps": "experts.down_proj",
        "ffn_gate_up_exps": "experts.gate+up",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # in Ollama's earlier files
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
)


# The vision tower


def build_tower(config: Json, processor_config: Json, max_tokens: int) -> TowerSpec:
    vision = config["vision_config"]
    pooling = vision.get("pooling_kernel_size", 3)
    wanted_tokens = min(max_tokens, processor_config.get("max_soft_tokens", 280))
    fitting = [count for count in _TRAINED_IMAGE_TOKENS if count <= wanted_tokens]
    tokens = max(fitting, default=_TRAINED_IMAGE_TOKENS[0])

    def layout(processed: Mapping[str, Any]) -> ImageLayout:
        return ["<|image>", int(processed["num_soft_tokens_per_image"][0]), "<image|>"]

    overrides = {
        "patch_size": vision.get("patch_size", 16),
        "pooling_kernel_size": pooling,
        "max_soft_tokens": tokens,
        "image_mean": [0, 0, 0],
        "image_std": [1, 1, 1],
    }
    return TowerSpec(
        model_class="Gemma4",
        modules=("vision_tower", "embed_vision"),
        processor_class="Gemma4",
        preprocessing=processor_config | overrides,
        inputs=("image_position_ids",),
        layout=layout,
        image_token="<|image|>",
        placeholder_token="<|image|>",
        max_image_tokens=tokens,
        patches_per_token=pooling**2,
    )


def gguf_tower_config(tower: TowerMetadata) -> Json:
    return {
        "vision_config": {
            "intermediate_size": tower.shape("up_proj.weight")[0],
            "num_key_value_heads": tower.vision_keys["attention.head_count"],
            "head_dim": tower.head_dim,
            "pooling_kernel_size": tower.vision_keys.get("projector.scale_factor") or 3,
            "position_embedding_size": tower.shape("position_embedding_table")[1],
            "use_clipped_linears": bool(tower.shape("input_min")),
            "standardize": bool(tower.shape("std_scale")),
        }
    }


_TOWER_NAMES = TensorNames(
    model={
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    },
    layers_module="vision_tower.encoder.layers",
    layer={
        "ln1": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
)
_GGUF_TOWER = GgufTower(
    projector_type="gemma4v",
    text_model_types=("gemma4_text",),
    config=gguf_tower_config,
    tensor_names=_TOWER_NAMES,
    # The files hold it as a convolution, with the channels first.
    conversions={"input_proj.weight": Conversion(undo=lambda weight, vision_config: weight.permute(0, 2, 3, 1))},
)

FAMILY = [
    LanguageModel("gemma4_text", build_decoder, DEFAULTS),
    VisionLanguageModel("gemma4", "gemma4_text", tied_head=True, build_tower=build_tower, gguf=_GGUF_TOWER),
    LanguageModel("gemma4_unified_text", build_decoder, UNIFIED_DEFAULTS),
    VisionLanguageModel("gemma4_unified", "gemma4_unified_text", tied_head=True),
    GgufArchitecture(
        "gemma4",
        model_type="gemma4_text",
        config=gguf_config,
        tensor_names=GGUF_NAMES,
        splits={"q+k+v": _split_qkv},
        fix_metadata=fix_metadata,
    ),
]
