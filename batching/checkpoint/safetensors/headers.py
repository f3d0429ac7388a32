"""The language model's tensors in a folder of safetensors files, under the names of transformers' text-only model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from batching.checkpoint.safetensors.source import read_json, weight_files
from batching.errors import ModelError

_STACK = r"(\.experts\.(?:gate_up|down)_proj)"
_RENAMES = [
    (re.compile(old), new)
    for old, new in {
        r"^(model\.|language_model\.|text_model\.)+": "model.",
        # An embedding model is saved without a head, and so without the prefix.
        r"^(?=embed_tokens\.|norm\.|layers\.\d+\.(self_attn|mlp|\w+_layernorm)\.)": "model.",
        r"^model\.lm_head\.": "lm_head.",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        # A stack of experts gets the parts of a linear layer.
        _STACK + "$": r"\1.weight",
        _STACK + "_bias$": r"\1.bias",
        _STACK + "_blocks$": r"\1.weight_packed",
        _STACK + "_scales?(_inv)?$": r"\1.weight_scale\2",
    }.items()
]
# Not the towers, the layers that draft tokens, or the second copy of the weights that Mistral ships.
_LANGUAGE_MODEL = re.compile(r"model\.(layers\.|norm\.|embed_tokens|per_layer_)|lm_head\.")


def _renamed(name: str) -> str:
    for old, new in _RENAMES:
        if old.search(name):  # twice as fast as substituting, and a model may have 100,000 tensors
            name = old.sub(new, name)
    return name


@dataclass(frozen=True, slots=True)
class TensorHeader:
    path: Path
    name: str  # in the file
    dtype: str
    shape: tuple[int, ...]

    @property
    def item_bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(1, int(bits[0]) // 8) if bits else 1

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def mismatch(self, found: tuple[int, ...], expected: tuple[int, ...]) -> ModelError:
        return ModelError(f"{self.name} in {self.path} has shape {found}, but config.json implies {expected}.")


class TensorHeaders(dict[str, TensorHeader]):
    """It lists a folder's tensors by name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # EXL2 folders often keep the index of the model that they were made from, so it only settles ties.
        self._index: dict[str, str] = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
        shards = set(self._index.values())
        paths = sorted(weight_files(folder), key=lambda path: path.name in shards)
        self._files = {path: _open(path) for path in paths}
        for path, file in self._files.items():
            for stored in file.keys():  # noqa: SIM118
                if _LANGUAGE_MODEL.match(name := _renamed(stored)):
                    header = file.get_slice(stored)
                    self[name] = TensorHeader(path, stored, header.get_dtype(), tuple(header.get_shape()))

    def __missing__(self, name: str) -> TensorHeader:
        layer = name.rpartition(".")[0] + "."
        absent = {shard for shard in set(self._index.values()) if not (self._folder / shard).exists()}
        shards = (shard for key, shard in self._index.items() if shard in absent and _renamed(key).startswith(layer))
        hint = next((f" Its file, {shard}, is missing." for shard in shards), "")
        raise ModelError(f"{self._folder} has no tensor {name}.{hint}")

    def read(self, name: str) -> Any:
        stored = self[name]
        return self._files[stored.path].get_tensor(stored.name)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "numpy")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or incomplete: {error}") from None
