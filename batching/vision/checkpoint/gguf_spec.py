"""The record with which a family in `batching.models` describes its vision tower in GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from batching.checkpoint.gguf.names import NameTable, TensorNames
from batching.vision.checkpoint.stored import Conversion, TowerTensor
from batching.vision.spec import Json


@dataclass(frozen=True, slots=True)
class TowerMetadata:
    """A TowerMetadata holds what a GGUF file says about a vision tower, for a family to make a config from."""

    file_keys: Json  # those under the file's architecture, such as `clip.`, without it
    vision_keys: Json  # those under `vision.` within that
    tensors: dict[str, TowerTensor]  # by transformers' names
    text_config: Json

    @property
    def head_dim(self) -> int:
        return int(self.vision_keys["embedding_length"] // self.vision_keys["attention.head_count"])

    @property
    def spatial_merge_size(self) -> int:
        return int((self.vision_keys | self.file_keys).get("spatial_merge_size") or 2)

    def shape(self, ending: str) -> tuple[int, ...]:
        """Of the first tensor whose name has this ending, or empty. Not all files state every size as a key."""
        for name, tensor in self.tensors.items():
            if name.endswith(ending):
                return tensor.stored[0].shape
        return ()


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufTower:
    """A GgufTower says how llama.cpp and Ollama store a family's vision tower."""

    projector_type: str  # llama.cpp's name for it in an mmproj file
    text_model_types: tuple[str, ...]  # the language models that it is published with
    fits_any_decoder: bool = False  # its projector needs nothing of a decoder but the hidden size
    config: Callable[[TowerMetadata], Json]  # its keys of config.json and `vision_config`, on top of the usual ones
    tensor_names: TensorNames  # its layers are `v.blk.N.`, and a key without a suffix stands for any suffix
    further_names: Callable[[Json], NameTable] | None = None  # outside the layers, from the keys under `vision.`
    # Both by the ending of transformers' name. Only llama.cpp makes the latter.
    conversions: Mapping[str, Conversion] = field(default_factory=dict)
    llama_cpp_conversions: Mapping[str, Conversion] = field(default_factory=dict)
