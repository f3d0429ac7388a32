"""A vision tower as its files hold it, whatever their format."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from batching.checkpoint.gguf.header import GgufTensor
from batching.errors import ModelError
from batching.layers.specs import DecoderConfig
from batching.vision.spec import Json, TowerSpec

if TYPE_CHECKING:
    from torch import Tensor

_FLOAT_TYPES = "F32", "F16", "BF16"  # safetensors and GGUF have the same names for these


@dataclass(frozen=True, slots=True)
class Conversion:
    """A Conversion says how to undo what a converter to GGUF did to one tensor."""

    stack_axis: int | None = None  # its stored parts are stacked along this axis, and not concatenated by rows
    undo: Callable[["Tensor", Json], "Tensor"] | None = None  # it also gets the `vision_config`


@dataclass(frozen=True, slots=True)
class TowerTensor:
    """A TowerTensor is one tensor of transformers' model, which the files may hold in several parts."""

    stored: tuple[GgufTensor, ...]
    conversion: Conversion = Conversion()

    @property
    def numel(self) -> int:
        return sum(math.prod(part.shape) for part in self.stored)


@dataclass(frozen=True, slots=True)
class TowerFiles:
    """A TowerFiles holds what a model's files say about its tower, as a safetensors folder would have it."""

    config: Json  # of the whole vision-language model
    processor_config: Json
    tensors: dict[str, TowerTensor]  # by canonical name; it may hold the decoder's too
    is_gguf: bool


def canonical_name(name: str) -> str:
    """A tensor's name without the levels that differ between versions of transformers."""
    return re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.|\.linear(?=\.weight)", "", name)


@dataclass(frozen=True, slots=True, eq=False)
class StoredTower:
    """A StoredTower is a usable vision tower whose weights have not been read yet."""

    spec: TowerSpec
    config: Json  # of the whole vision-language model
    hidden: int  # of the decoder
    bidirectional: bool  # whether an image's tokens attend to each other bidirectionally in the decoder
    tensors: dict[str, TowerTensor]  # by canonical name

    @classmethod
    def of(cls, spec: TowerSpec, files: TowerFiles, decoder: DecoderConfig) -> "StoredTower":
        tensors = {name: tensor for name, tensor in files.tensors.items() if _top_module(name) in spec.modules}
        if missing := set(spec.modules) - {_top_module(name) for name in tensors}:
            raise ModelError(f"its files have no weights for {min(missing)}")
        for name, tensor in tensors.items():
            if not files.is_gguf and tensor.stored[0].type_name not in _FLOAT_TYPES:
                raise ModelError(f"its vision tower is quantized ({name})")
        if spec.deepstack_layers != decoder.deepstack_layers:
            counts = f"{spec.deepstack_layers} layers, but its decoder takes them in {decoder.deepstack_layers}"
            raise ModelError(f"its vision tower has features for {counts}")
        bidirectional = any(block.heads.bidirectional for block in decoder.attention_blocks)
        return cls(spec, files.config, decoder.hidden, bidirectional, tensors)

    @property
    def output_width(self) -> int:
        """Of an embedding with its DeepStack features."""
        return self.hidden * (1 + self.spec.deepstack_layers)

    @property
    def pad_token(self) -> int:
        """The token that a decoder with per-layer embeddings looks up in the place of an image's embedding."""
        return int(self.config.get("text_config", {}).get("pad_token_id") or 0)

    @property
    def encoder_cache_tokens(self) -> int:
        """How many of its latest embeddings are kept."""
        return 2 * self.spec.max_image_tokens

    def weight_bytes(self, item_bytes: int) -> int:
        return item_bytes * sum(tensor.numel for tensor in self.tensors.values())

    def workspace_bytes(self, item_bytes: int) -> int:
        vision = self.config["vision_config"]
        patches = self.spec.max_image_tokens * self.spec.patches_per_token
        # The share of the hidden size is large because norms and RoPE work in float32.
        per_patch: int = 3 * vision.get("intermediate_size", 4304) + 16 * vision.get("hidden_size", 1152)
        activations = patches * (per_patch + self.spec.extra_workspace)
        embeddings = (self.encoder_cache_tokens + self.spec.max_image_tokens) * self.output_width
        return item_bytes * (activations + embeddings)


def _top_module(name: str) -> str:
    return name.partition(".")[0]
