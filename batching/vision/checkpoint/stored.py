"""A vision tower as its files hold it, whatever their format."""

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from batching.checkpoint.gguf.header import GgufTensor
from batching.errors import ModelError
from batching.layers.specs import AttentionSpec, DecoderConfig
from batching.models.common import Json
from batching.vision.spec import TowerSpec

Change = Literal["none", "split by frame", "plus one", "channels first", "pairs adjacent"]


class Pieces(NamedTuple):
    """One tensor of transformers' model."""

    stored: tuple[GgufTensor, ...]  # runs of its rows, unless the change splits it otherwise
    change: Change = "none"  # what a converter did to it

    @property
    def size(self) -> int:
        return sum(math.prod(each.shape) for each in self.stored)


Found = tuple[Json, Json, dict[str, Pieces]]  # config.json, what the processor's file states, and tensors by name


def plain_name(name: str) -> str:
    """Without the levels that differ between versions of transformers."""
    return re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.|\.linear(?=\.weight)", "", name)


@dataclass(frozen=True, slots=True, eq=False)
class StoredTower:
    spec: TowerSpec
    config: Json  # of the wrapper
    hidden: int  # of the decoder
    two_way: bool  # whether an image's tokens see each other there
    tensors: dict[str, Pieces]  # by plain name

    @classmethod
    def of(cls, spec: TowerSpec, config: Json, decoder: DecoderConfig, tensors: dict[str, Pieces]) -> "StoredTower":
        own = {name: pieces for name, pieces in tensors.items() if name.partition(".")[0] in spec.modules}
        if absent := set(spec.modules) - {name.partition(".")[0] for name in own}:
            raise ModelError(f"its files have no weights for {min(absent)}")
        for name, pieces in own.items():
            if not pieces.stored[0].type_name:
                raise ModelError(f"its vision tower is quantized ({name})")
        two_way = any(isinstance(block, AttentionSpec) and block.heads.two_way for block in decoder.blocks)
        return cls(spec, config, decoder.hidden, two_way, own)

    @property
    def blank_token(self) -> int:
        """What Gemma 4 looks up for each layer in an embedding's place."""
        return int(self.config.get("text_config", {}).get("pad_token_id") or 0)

    @property
    def kept_tokens(self) -> int:
        """Of its latest results."""
        return 2 * self.spec.most_tokens

    def weight_bytes(self, item_bytes: int) -> int:
        return item_bytes * sum(pieces.size for pieces in self.tensors.values())

    def workspace_bytes(self, item_bytes: int) -> int:
        """Norms and rotations work in float32. Pixtral also makes a dense mask, and keeps each layer's result."""
        vision, patches = self.config["vision_config"], self.spec.most_tokens * self.spec.patches_per_token
        hidden = vision.get("hidden_size", 1152)
        width: int = 3 * vision.get("intermediate_size", 4304) + 16 * hidden
        if self.spec.processor == "Pixtral":
            width += 2 * patches + vision.get("num_hidden_layers", 24) * hidden
        return item_bytes * (patches * width + (self.kept_tokens + self.spec.most_tokens) * self.hidden)
