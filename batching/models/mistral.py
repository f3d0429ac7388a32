"""Mistral and Ministral 3: a Llama with an optional sliding window. Mistral 3 adds Pixtral's vision tower."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import deinterleave_rope
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config, rope_parameters
from batching.checkpoint.gguf.names import TensorNames
from batching.errors import ModelError
from batching.layers.specs import DecoderConfig
from batching.models import common, mixtral
from batching.models.base import Json, LanguageModel, VisionLanguageModel
from batching.vision.checkpoint.gguf_spec import GgufTower, TowerMetadata
from batching.vision.checkpoint.stored import Conversion
from batching.vision.spec import MAX_ASPECT_RATIO, ImageLayout, TowerSpec

if TYPE_CHECKING:
    from torch import Tensor

_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5}
_PROCESSOR_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads(config, window=common.sliding_window(config))
    layers = [(common.attention(layer, heads), common.mlp(config, layer)) for layer in common.layer_names(config)]
    return common.decoder(config, layers)


def gguf_config(gguf: GgufMetadata) -> Json:
    """Ministral 3 is known by the scaling of its queries. No file records a window."""
    if beta := gguf.get("attention.temperature_scale"):
        rope = rope_parameters(gguf) | {"llama_4_scaling_beta": beta}
        return mlp_config(gguf) | {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}
    if gguf.get("expert_count"):
        return mixtral.gguf_config(gguf)
    return mlp_config(gguf) | {"sliding_window": None}


# The vision tower


def build_tower(config: Json, processor_config: Json, max_tokens: int) -> TowerSpec:
    vision = config["vision_config"]
    merge_size = config.get("spatial_merge_size", 2)
    token_side = vision["patch_size"] * merge_size  # in pixels
    longest_edge = processor_config.get("size", {}).get("longest_edge", vision["image_size"])
    max_tokens_across = min(math.isqrt(max_tokens), longest_edge // token_side)
    max_edge = max_tokens_across * token_side
    max_patches = (max_tokens_across * merge_size) ** 2

    def layout(processed: Mapping[str, Any]) -> ImageLayout:
        rows, columns = (int(pixels) // token_side for pixels in processed["image_sizes"][0])
        row: ImageLayout = [columns, "[IMG_BREAK]"]
        return [*(row * rows)[:-1], "[IMG_END]"]

    sizes = {"patch_size": token_side, "size": {"longest_edge": max_edge}}
    return TowerSpec(
        model_class="Mistral3",
        modules=("vision_tower", "multi_modal_projector"),
        processor_class="Pixtral",
        preprocessing=_PROCESSOR_DEFAULTS | processor_config | sizes,
        inputs=("image_sizes",),
        layout=layout,
        image_token="[IMG]",
        placeholder_token="[IMG]",
        max_image_tokens=max_tokens_across**2,
        patches_per_token=merge_size**2,
        max_aspect_ratio=min(MAX_ASPECT_RATIO, max_edge // 2),  # or the shorter side would be scaled to no pixel
        # Pixtral makes a dense attention mask, and keeps each layer's result.
        extra_workspace=2 * max_patches + vision.get("num_hidden_layers", 24) * vision.get("hidden_size", 1152),
        embed=_embed,
    )


def _embed(model: Any, inputs: Mapping[str, "Tensor"], concat: Callable[..., "Tensor"]) -> list["Tensor"]:
    """Its `get_image_features` squeezes away the axis of the tokens when there is only one, and then fails."""
    sizes = inputs["image_sizes"]
    states = model.vision_tower(inputs["pixel_values"], image_sizes=sizes, output_hidden_states=True).hidden_states
    layers = model.config.vision_feature_layer
    if isinstance(layers, int):
        layers = [layers]
    features = concat([states[layer][0] for layer in layers], dim=-1)
    return [model.multi_modal_projector(features, sizes)]


def gguf_tower_config(tower: TowerMetadata) -> Json:
    intermediate_size = tower.shape("up_proj.weight")[0]
    if not tower.shape("merging_layer.weight"):
        raise ModelError("its projector merges no patches, as Pixtral 12B's, which is not supported")
    return {
        "vision_config": {
            "model_type": "pixtral",
            "intermediate_size": intermediate_size,
            "image_size": tower.vision_keys["image_size"],
            "head_dim": tower.head_dim,
            "hidden_act": "gelu" if tower.file_keys.get("use_gelu") else "silu",
        },
        "spatial_merge_size": tower.spatial_merge_size,
        "multimodal_projector_bias": bool(tower.shape("linear_1.bias")),
    }


def _deinterleave_tower_rope(weight: "Tensor", vision_config: Json) -> "Tensor":
    return weight.view(vision_config["num_attention_heads"], -1, 2, weight.shape[1]).transpose(1, 2)


# Where a tensor has two names, the first is llama.cpp's and the second Ollama's.
_TOWER_NAMES = TensorNames(
    model={
        "v.patch_embd": "vision_tower.patch_conv",
        "v.patch_conv": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "v.encoder_norm": "vision_tower.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.patch_merger.merging_layer": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.linear_1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
        "mm.linear_2": "multi_modal_projector.linear_2",
    },
    layers_module="vision_tower.transformer.layers",
    layer={
        "ln1": "attention_norm",
        "attn_norm": "attention_norm",
        "attn_q": "attention.q_proj",
        "attn_k": "attention.k_proj",
        "attn_v": "attention.v_proj",
        "attn_output": "attention.o_proj",
        "ln2": "ffn_norm",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.gate_proj",
        "ffn_up": "feed_forward.up_proj",
        "ffn_down": "feed_forward.down_proj",
    },
)
_GGUF_TOWER = GgufTower(
    projector_type="pixtral",
    text_model_types=("mistral", "ministral3"),
    fits_any_decoder=True,  # Mistral Small 3.1's file may say llama
    config=gguf_tower_config,
    tensor_names=_TOWER_NAMES,
    llama_cpp_conversions={
        "attention.q_proj.weight": Conversion(undo=_deinterleave_tower_rope),
        "attention.k_proj.weight": Conversion(undo=_deinterleave_tower_rope),
    },
)

FAMILY = [
    LanguageModel("mistral", build_decoder, _MISTRAL_DEFAULTS),
    LanguageModel("ministral3", build_decoder, _MINISTRAL3_DEFAULTS),
    VisionLanguageModel("mistral3", "mistral", tied_head=True, build_tower=build_tower, gguf=_GGUF_TOWER),
    GgufArchitecture(
        "mistral3", model_type="mistral", config=gguf_config, restore=deinterleave_rope, ollama_pre_tokenizer="tekken"
    ),
]
