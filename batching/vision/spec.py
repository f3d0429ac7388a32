"""The vision towers that can feed the native decoder: what transformers needs to run each, and its image's tokens."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from batching.models.common import Json

Layout = list[str | int]  # text, and runs of so many embeddings
_MOST_ASPECT = 200  # Qwen's processor refuses a thinner image


@dataclass(frozen=True, slots=True, eq=False)
class TowerSpec:
    wrapper: str  # transformers' classes are <wrapper>Config and <wrapper>Model
    modules: tuple[str, ...]  # of that model
    processor: str  # its class is <processor>ImageProcessorPil, which needs no torchvision
    preprocessing: Json
    inputs: tuple[str, ...]  # what the tower takes of the processor's results, besides the pixels
    layout: Callable[[Mapping[str, Any]], Layout]  # from those results, what takes the marker's place
    marker: str  # the token that a template writes for an image
    filler: str  # the token that stands for an embedding
    most_tokens: int
    patches_per_token: int
    frame: str = "{}"  # what a template writes around the marker
    most_aspect: int = _MOST_ASPECT  # the longer side of an image that the processor takes, over its shorter one


def idefics3(config: Json, stated: Json, limit: int) -> TowerSpec:
    """SmolVLM. An image is a grid of tiles, and then one more tile of the whole."""
    vision, merged = config["vision_config"], config.get("scale_factor", 2) ** 2
    side, edge = vision["image_size"], "<fake_token_around_image>"
    each = (side // vision["patch_size"]) ** 2 // merged
    longest = min(stated.get("size", {}).get("longest_edge", 4 * side), math.isqrt(max(1, limit // each - 1)) * side)
    splits = stated.get("do_image_splitting", True) and longest > side

    def layout(results: Mapping[str, Any]) -> Layout:
        tiles: Layout = []
        for row in range(results["rows"][0][0]):
            for column in range(results["cols"][0][0]):
                tiles += f"{chr(10) * (row > 0 == column)}{edge}<row_{row + 1}_col_{column + 1}>", each
        return [*tiles, "\n\n" * bool(tiles) + f"{edge}<global-img>", each, edge]

    sizes = {"max_image_size": {"longest_edge": side}, "do_image_splitting": splits, "do_pad": False}
    sizes |= {"size": {"longest_edge": longest}, "return_row_col_info": True}
    tokens = each * (1 + splits * math.ceil(longest / side) ** 2)
    wrapper, modules = "SmolVLM" if config["model_type"] == "smolvlm" else "Idefics3", ("vision_model", "connector")
    return TowerSpec(wrapper, modules, "Idefics3", stated | sizes, (), layout, "<image>", "<image>", tokens, merged)


def gemma3(config: Json, stated: Json, limit: int) -> TowerSpec:
    vision, tokens = config["vision_config"], config.get("mm_tokens_per_image", 256)
    side = vision["image_size"]
    return TowerSpec(
        "Gemma3",
        ("vision_tower", "multi_modal_projector"),
        "Gemma3",
        stated | {"size": {"height": side, "width": side}, "do_pan_and_scan": False},
        inputs=(),
        layout=lambda results: ["\n\n<start_of_image>", tokens, "<end_of_image>\n\n"],
        marker="<start_of_image>",
        filler="<image_soft_token>",
        most_tokens=tokens,
        patches_per_token=(side // vision["patch_size"]) ** 2 // tokens,
    )


def gemma4(config: Json, stated: Json, limit: int) -> TowerSpec:
    vision = config["vision_config"]
    sizes = {"patch_size": vision.get("patch_size", 16), "pooling_kernel_size": vision.get("pooling_kernel_size", 3)}
    wanted = min(limit, stated.get("max_soft_tokens", 280))
    tokens = next((count for count in (1120, 560, 280, 140) if count <= wanted), 70)  # it was trained with these
    return TowerSpec(
        "Gemma4",
        ("vision_tower", "embed_vision"),
        "Gemma4",
        stated | sizes | {"max_soft_tokens": tokens, "image_mean": [0] * 3, "image_std": [1] * 3},
        inputs=("image_position_ids",),
        layout=lambda results: ["<|image>", int(results["num_soft_tokens_per_image"][0]), "<image|>"],
        marker="<|image|>",
        filler="<|image|>",
        most_tokens=tokens,
        patches_per_token=sizes["pooling_kernel_size"] ** 2,
    )


def qwen3_5(config: Json, stated: Json, limit: int) -> TowerSpec:
    patch, merge = config["vision_config"].get("patch_size", 16), config["vision_config"].get("spatial_merge_size", 2)
    area, size = (patch * merge) ** 2, stated.get("size") or {}  # its "edges" count pixels
    most = min(limit * area, stated.get("max_pixels") or size.get("longest_edge", limit * area))
    least = min(most, stated.get("min_pixels") or size.get("shortest_edge", 64 * area))
    return TowerSpec(
        "Qwen3_5Moe" if config["model_type"] == "qwen3_5_moe" else "Qwen3_5",
        ("visual",),
        "Qwen2VL",
        stated | {"patch_size": patch, "merge_size": merge, "min_pixels": least, "max_pixels": most},
        inputs=("image_grid_thw",),
        layout=lambda results: [int(results["image_grid_thw"].prod()) // merge**2],
        marker="<|image_pad|>",
        filler="<|image_pad|>",
        most_tokens=most // area,
        patches_per_token=merge**2,
        frame="<|vision_start|>{}<|vision_end|>",
        most_aspect=min(_MOST_ASPECT, most // area),  # or even one row of tokens would pass the limit
    )


def mistral3(config: Json, stated: Json, limit: int) -> TowerSpec:
    vision, merge = config["vision_config"], config.get("spatial_merge_size", 2)
    side = vision["patch_size"] * merge
    across = min(math.isqrt(limit), stated.get("size", {}).get("longest_edge", vision["image_size"]) // side)

    def layout(results: Mapping[str, Any]) -> Layout:
        rows, columns = (int(length) // side for length in results["image_sizes"][0])
        line: Layout = [columns, "[IMG_BREAK]"]
        return [*(line * rows)[:-1], "[IMG_END]"]

    colours = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
    sizes = {"patch_size": side, "size": {"longest_edge": across * side}}
    return TowerSpec(
        "Mistral3",
        ("vision_tower", "multi_modal_projector"),
        "Pixtral",
        colours | stated | sizes,
        inputs=("image_sizes",),
        layout=layout,
        marker="[IMG]",
        filler="[IMG]",
        most_tokens=across**2,
        patches_per_token=merge**2,
        most_aspect=min(_MOST_ASPECT, across * side // 2),  # or the shorter side would be scaled to no pixel
    )


# By the wrapper's `model_type`. Each takes config.json, what the processor's file states, and --max-image-tokens.
TOWERS = {
    "idefics3": idefics3,
    "smolvlm": idefics3,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "mistral3": mistral3,
}
