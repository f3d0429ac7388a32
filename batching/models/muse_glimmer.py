"""Muse Glimmer: gated attention with RoPE only in its windowed layers, and a norm on both sides of every block."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import TensorView, deinterleave_rope, subtract_one_from_norms
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config, rope_parameters, sliding_window_config
from batching.checkpoint.gguf.names import TensorNames
from batching.layers.specs import BlockSpec, DecoderConfig, Heads, OutputNormSpec
from batching.models import common, gemma3
from batching.models.base import Json, LanguageModel, VisionLanguageModel
from batching.models.common import FULL, SLIDING
from batching.types.step import NO_WINDOW
from batching.vision.checkpoint.gguf_spec import GgufTower, TowerMetadata
from batching.vision.checkpoint.stored import Conversion
from batching.vision.spec import MAX_ASPECT_RATIO, ImageLayout, TowerSpec

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from torch import Tensor

_DEFAULTS = {
    "final_logit_softcapping": 20.0,
    "head_dim": 128,
    "hidden_activation": "silu",
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "output_multiplier": 26**-0.5,
    "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}
_LANCZOS = 1  # Pillow's number for it


def build_decoder(config: Json) -> DecoderConfig:
    @cache  # layers of one type must share one object
    def heads(has_rope: bool, is_sliding: bool) -> Heads:
        rope = common.rope_parameters(config) | ({} if has_rope else {"rope_type": "none"})
        window = common.sliding_window(config) if is_sliding else NO_WINDOW
        scale = config["qk_scale_factor"] * config["head_dim"] ** -0.5
        return common.heads(config, rope=rope, window=window, scale=scale)

    names = common.layer_names(config)
    # Unless the file says otherwise, every fourth layer from the last has full attention and no RoPE.
    is_usual = [(len(names) - 1 - index) % 4 != 0 for index in range(len(names))]
    usual_types = [SLIDING if usual else FULL for usual in is_usual]
    layer_types = common.layer_types({"layer_types": usual_types} | config, SLIDING, period=4)
    has_rope = config.get("layer_rope_theta", is_usual)  # transformers reads only whether an entry is 0
    head_norm = {"head_norm" if config.get("stores_head_norms") else "weightless_head_norm": True}

    layers: list[list[BlockSpec]] = []
    for index, layer in enumerate(names):
        layer_heads = heads(bool(has_rope[index]), layer_types[index] == SLIDING)
        blocks = [
            common.attention(layer, layer_heads, gate_proj=True, **head_norm),
            OutputNormSpec(f"{layer}.post_attention_layernorm", eps=config["post_norm_eps"]),
            gemma3.mlp(config, layer, int(config["intermediate_size"])),
            OutputNormSpec(f"{layer}.post_feedforward_layernorm", eps=config["post_norm_eps"]),
        ]
        layers.append(blocks)
    layers[0].insert(0, OutputNormSpec("model.embed_tokens.embed_norm", has_weight=False))
    return common.decoder(
        config,
        layers,
        norm_offset=1.0,
        final_norm_has_offset=False,
        logit_gain=float(config["output_multiplier"]),
        logit_cap=config["final_logit_softcapping"],
        overflows_float16=True,
    )


# GGUF


def gguf_config(gguf: GgufMetadata) -> Json:
    windows = sliding_window_config(gguf, period=4)
    theta = gguf.get("rope.freq_base_swa") or rope_parameters(gguf)["rope_theta"]
    return {
        **mlp_config(gguf),
        **windows,
        "rope_parameters": rope_parameters(gguf) | {"rope_theta": theta},
        "layer_rope_theta": [theta if layer_type == SLIDING else 0 for layer_type in windows["layer_types"]],
        "output_multiplier": gguf["logit_scale"],
        "final_logit_softcapping": gguf.get("final_logit_softcapping", 30.0) or None,  # llama.cpp's default
        # The converter gives the head norms weights, and folds the factor into those. The second key is ours.
        "qk_scale_factor": 1.0,
        "stores_head_norms": True,
    }


def _restore(name: str, view: TensorView, config: Json) -> TensorView:
    if name == "model.norm.weight":
        return view
    return subtract_one_from_norms(name, deinterleave_rope(name, view, config), config)


# The vision tower


def build_tower(config: Json, processor_config: Json, max_tokens: int) -> TowerSpec:
    """Its own processor needs torchvision. Qwen's cuts the same patches, once the picture has its size."""
    vision = config["vision_config"]
    patch_size = vision.get("patch_size", 14)
    merge_size = vision.get("merge_size", 2)
    token_side = patch_size * merge_size
    most_tokens = min(max_tokens, processor_config.get("max_image_tokens", 4096))

    def resize(picture: "Picture") -> "Picture":
        columns, rows = _token_grid(picture.width / token_side, picture.height / token_side, most_tokens)
        return picture.resize((columns * token_side, rows * token_side), processor_config.get("resample", _LANCZOS))

    def layout(processed: Mapping[str, Any]) -> ImageLayout:
        return ["<|image_start|>", int(processed["image_grid_thw"].prod()) // merge_size**2, "<|image_end|>"]

    statistics = {key: processor_config[key] for key in ("image_mean", "image_std") if key in processor_config}
    patches = {"do_resize": False, "patch_size": patch_size, "merge_size": 1, "temporal_patch_size": 1}
    return TowerSpec(
        model_class="MuseGlimmer",
        modules=("vision_tower", "vision_adapter", "vision_projection"),
        processor_class="Qwen2VL",
        preprocessing=statistics | patches,
        resize=resize,
        inputs=("image_grid_thw",),
        layout=layout,
        image_token="<|patch|>",
        placeholder_token="<|patch|>",
        max_image_tokens=most_tokens,
        patches_per_token=merge_size**2,
        max_aspect_ratio=min(MAX_ASPECT_RATIO, most_tokens),  # or even one row of tokens would pass the limit
        embed=_embed,
    )


def _token_grid(width: float, height: float, most_tokens: int) -> tuple[int, int]:
    """The columns and rows for a picture whose sides are given in tokens: each rounded so as to keep its shape best."""
    columns, rows = width, height
    if width * height > most_tokens:
        rows = math.sqrt(most_tokens / (width / height))
        columns = rows * (width / height)
    roundings = math.floor, math.ceil
    # A set of (rows, columns), whose order settles a tie as in transformers.
    grids = {(round_rows(rows), round_columns(columns)) for round_rows in roundings for round_columns in roundings}
    fitting = [grid for grid in grids if 0 < grid[0] * grid[1] <= most_tokens] or [(1, 1)]
    best_rows, best_columns = min(fitting, key=lambda grid: abs(grid[0] / grid[1] - height / width))
    return best_columns, best_rows


def _embed(model: Any, inputs: Mapping[str, "Tensor"], cat: Callable[..., "Tensor"]) -> list["Tensor"]:
    """A picture is a clip of equal frames. The projector's last norm is left to the one on all embeddings."""
    frames = cat([inputs["pixel_values"]] * model.config.vision_config.patch_temporal, dim=1)
    features = model.vision_tower(pixel_values=frames, grid_thw=inputs["image_grid_thw"]).last_hidden_state
    return [model.vision_projection(model.vision_adapter(features))]


def gguf_tower_config(tower: TowerMetadata) -> Json:
    grid_side = math.isqrt(tower.shape("position_embedding_table.weight")[0])
    projector_width, merged_width = tower.shape("vision_adapter.fc1.weight")
    return {
        "vision_config": {
            "intermediate_size": tower.shape("mlp.fc1.weight")[0],
            "merge_size": tower.spatial_merge_size,
            "patch_temporal": 1,  # the converter adds up the frames' weights
            "pos_emb_height": grid_side,
            "pos_emb_width": grid_side,
        },
        "out_hidden_size": merged_width,
        "projector_hidden_size": projector_width,
    }


def _deinterleave_tower_rope(tensor: "Tensor", vision_config: Json) -> "Tensor":
    return tensor.view(vision_config["num_attention_heads"], -1, 2, *tensor.shape[1:]).transpose(1, 2)


_TOWER_NAMES = TensorNames(
    model={
        "v.patch_embd": "vision_tower.patch_embedder.patch_embedding",
        "v.position_embd": "vision_tower.patch_embedder.position_embedding_table",
        "v.pre_ln": "vision_tower.ln_pre",
        "v.post_ln": "vision_tower.ln_post",
        "mm.0": "vision_adapter.fc1",
        "mm.1": "vision_adapter.fc2",
        "mm.2": "vision_projection",
    },
    layers_module="vision_tower.layers",
    layer={
        "ln1": "norm1",
        "attn_q": "attn.q_proj",
        "attn_k": "attn.k_proj",
        "attn_v": "attn.v_proj",
        "attn_output": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    },
)
_GGUF_TOWER = GgufTower(
    projector_type="muse-glimmer",
    text_model_types=("muse_glimmer_text",),
    config=gguf_tower_config,
    tensor_names=_TOWER_NAMES,
    llama_cpp_conversions=dict.fromkeys(
        ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias"), Conversion(undo=_deinterleave_tower_rope)
    ),
)

FAMILY = [
    LanguageModel("muse_glimmer_text", build_decoder, _DEFAULTS, training_obstacle=common.without_causal_lm),
    VisionLanguageModel(
        "muse_glimmer", "muse_glimmer_text", tied_head=False, build_tower=build_tower, gguf=_GGUF_TOWER
    ),
    GgufArchitecture(
        "muse-glimmer",
        model_type="muse_glimmer_text",
        config=gguf_config,
        tensor_names=gemma3.GGUF_NAMES.extended({"attn_gate": "self_attn.gate_proj"}),
        restore=_restore,
    ),
]
