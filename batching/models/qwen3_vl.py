"""Qwen3-VL, dense and MoE: a Qwen3 with Qwen3.5's vision tower and M-RoPE.

Features from inside the tower are also added to an image's tokens after each of the first layers (DeepStack).
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config, rope_parameters
from batching.checkpoint.gguf.names import NameTable
from batching.layers.specs import BlockSpec, DecoderConfig, DeepStackSpec
from batching.models import common, qwen3_5, qwen3_moe
from batching.models.base import Json, LanguageModel, VisionLanguageModel
from batching.vision.checkpoint.gguf_spec import TowerMetadata
from batching.vision.spec import TowerSpec

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = {"head_dim": 128, "rope_theta": 5e5}
_MOE_DEFAULTS = {"rope_theta": 5e5}
_MROPE_SECTIONS = [24, 20, 20]


def build_decoder(config: Json) -> DecoderConfig:
    return _decoder(config, lambda layer, index: common.mlp(config, layer))


def build_moe_decoder(config: Json) -> DecoderConfig:
    # transformers always renormalizes here, whatever the file says.
    return _decoder(
        config, lambda layer, index: qwen3_moe.feed_forward(config | {"norm_topk_prob": True}, layer, index)
    )


def _decoder(config: Json, feed_forward: Callable[[str, int], BlockSpec]) -> DecoderConfig:
    rope = {"mrope_section": _MROPE_SECTIONS} | common.rope_parameters(config)
    if rope["rope_type"] == "mrope":  # Qwen2-VL's name for it
        rope["rope_type"] = "default"
    heads = common.heads(config, rope=rope)
    deepstack_layers = config.get("deepstack_layers") or len(_deepstack_indexes(config))
    layers = []
    for index, layer in enumerate(common.layer_names(config)):
        blocks = [common.attention(layer, heads, head_norm=True), feed_forward(layer, index)]
        if index < deepstack_layers:
            blocks.append(DeepStackSpec(f"{layer}.deepstack", index))
        layers.append(blocks)
    return common.decoder(config, layers)


def _deepstack_indexes(config: Json) -> list[int]:
    """The tower's layers whose features are taken."""
    vision_config = config.get("vision_config")
    return list(vision_config.get("deepstack_visual_indexes", [8, 16, 24])) if vision_config else []


# GGUF


def gguf_config(gguf: GgufMetadata) -> Json:
    return mlp_config(gguf) | _gguf_image_config(gguf)


def gguf_moe_config(gguf: GgufMetadata) -> Json:
    return qwen3_moe.gguf_config(gguf) | _gguf_image_config(gguf)


def _gguf_image_config(gguf: GgufMetadata) -> Json:
    sections = gguf.get("rope.dimension_sections") or _MROPE_SECTIONS
    return {
        "rope_parameters": rope_parameters(gguf) | {"mrope_section": list(sections[:3])},
        # A key of ours, from llama.cpp's or from Ollama's.
        "deepstack_layers": gguf.get("n_deepstack_layers") or len(gguf.get("vision.deepstack_visual_indexes", ())),
    }


# The vision tower


def build_tower(config: Json, processor_config: Json, max_tokens: int) -> TowerSpec:
    return replace(
        qwen3_5.build_tower(config, processor_config, max_tokens),
        model_class="Qwen3VLMoe" if config["model_type"] == "qwen3_vl_moe" else "Qwen3VL",
        deepstack_layers=len(_deepstack_indexes(config)),
        embed=_embed,
    )


def _embed(model: Any, inputs: Mapping[str, "Tensor"], cat: Callable[..., "Tensor"]) -> list["Tensor"]:
    outputs = model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
    return [cat([outputs.pooler_output, *outputs.deepstack_features], dim=1)]


def _gguf_deepstack_indexes(vision_keys: Json) -> list[int]:
    flagged = [index for index, is_taken in enumerate(vision_keys.get("is_deepstack_layers", ())) if is_taken]
    return flagged or list(vision_keys.get("deepstack_visual_indexes", ()))


def gguf_tower_config(tower: TowerMetadata) -> Json:
    deepstack = {"deepstack_visual_indexes": _gguf_deepstack_indexes(tower.vision_keys)}
    return {"vision_config": qwen3_5.gguf_tower_config(tower)["vision_config"] | deepstack}


def _deepstack_names(vision_keys: Json) -> NameTable:
    """llama.cpp numbers a merger by its tower layer, and Ollama by its place in the list."""
    names = {}
    for place, layer in enumerate(_gguf_deepstack_indexes(vision_keys)):
        for short_name, module in {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}.items():
            merger = f"visual.deepstack_merger_list.{place}.{module}"
            names[f"v.deepstack.{layer}.{short_name}"] = merger
            names[f"v.deepstack_merger.{place}.{module}"] = merger
    return names


_GGUF_TOWER = replace(
    qwen3_5.GGUF_TOWER, text_model_types=("qwen3_vl_text",), config=gguf_tower_config, further_names=_deepstack_names
)
_GGUF_MOE_TOWER = replace(_GGUF_TOWER, text_model_types=("qwen3_vl_moe_text",))

FAMILY = [
    LanguageModel("qwen3_vl_text", build_decoder, _DEFAULTS, training_obstacle=common.without_causal_lm),
    VisionLanguageModel("qwen3_vl", "qwen3_vl_text", tied_head=False, build_tower=build_tower, gguf=_GGUF_TOWER),
    GgufArchitecture("qwen3vl", model_type="qwen3_vl_text", config=gguf_config, ollama_pre_tokenizer="qwen2"),
    LanguageModel("qwen3_vl_moe_text", build_moe_decoder, _MOE_DEFAULTS, training_obstacle=common.without_causal_lm),
    VisionLanguageModel(
        "qwen3_vl_moe", "qwen3_vl_moe_text", tied_head=False, build_tower=build_tower, gguf=_GGUF_MOE_TOWER
    ),
    GgufArchitecture(
        "qwen3vlmoe", model_type="qwen3_vl_moe_text", config=gguf_moe_config, ollama_pre_tokenizer="qwen2"
    ),
]
