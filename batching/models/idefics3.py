"""Idefics 3 and SmolVLM: a Llama with a SigLIP tower. An image is a grid of tiles, and then one tile of the whole."""

import math
from collections.abc import Mapping
from typing import Any

from batching.models import siglip
from batching.models.base import Json, VisionLanguageModel
from batching.vision.checkpoint.gguf_spec import GgufTower, TowerMetadata
from batching.vision.spec import ImageLayout, TowerSpec

_SEPARATOR = "<fake_token_around_image>"


def build_tower(config: Json, processor_config: Json, max_tokens: int) -> TowerSpec:
    vision = config["vision_config"]
    patches_per_token = config.get("scale_factor", 2) ** 2
    tile_side = vision["image_size"]
    tile_tokens = (tile_side // vision["patch_size"]) ** 2 // patches_per_token
    max_tiles_across = math.isqrt(max(1, max_tokens // tile_tokens - 1))
    longest_edge = processor_config.get("size", {}).get("longest_edge", 4 * tile_side)
    longest_edge = min(longest_edge, max_tiles_across * tile_side)
    splits = processor_config.get("do_image_splitting", True) and longest_edge > tile_side
    max_grid_tiles = math.ceil(longest_edge / tile_side) ** 2 if splits else 0

    def layout(processed: Mapping[str, Any]) -> ImageLayout:
        grid: ImageLayout = []
        for row in range(processed["rows"][0][0]):
            for column in range(processed["cols"][0][0]):
                line_break = "\n" if row > 0 and column == 0 else ""
                grid += [f"{line_break}{_SEPARATOR}<row_{row + 1}_col_{column + 1}>", tile_tokens]
        gap = "\n\n" if grid else ""
        return [*grid, f"{gap}{_SEPARATOR}<global-img>", tile_tokens, _SEPARATOR]

    sizes = {
        "size": {"longest_edge": longest_edge},
        "max_image_size": {"longest_edge": tile_side},
        "do_image_splitting": splits,
        "do_pad": False,
        "return_row_col_info": True,
    }
    return TowerSpec(
        model_class="SmolVLM" if config["model_type"] == "smolvlm" else "Idefics3",
        modules=("vision_model", "connector"),
        processor_class="Idefics3",
        preprocessing=processor_config | sizes,
        inputs=(),
        layout=layout,
        image_token="<image>",
        placeholder_token="<image>",
        max_image_tokens=(max_grid_tiles + 1) * tile_tokens,
        patches_per_token=patches_per_token,
    )


def gguf_tower_config(tower: TowerMetadata) -> Json:
    return {
        "vision_config": siglip.gguf_vision_config(tower),
        "scale_factor": tower.vision_keys.get("projector.scale_factor"),
    }


_GGUF_TOWER = GgufTower(
    projector_type="idefics3",
    text_model_types=("llama",),
    fits_any_decoder=True,
    config=gguf_tower_config,
    tensor_names=siglip.gguf_names("vision_model", projector={"mm.model.fc": "connector.modality_projection.proj"}),
)

FAMILY = [
    VisionLanguageModel("idefics3", "llama", tied_head=False, build_tower=build_tower, gguf=_GGUF_TOWER),
    VisionLanguageModel("smolvlm", "llama", tied_head=False, build_tower=build_tower),  # its GGUF files say idefics3
]
