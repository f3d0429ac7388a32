"""The tensors of a folder of safetensors files, by name."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from batching.errors import ModelError
from batching.registry.folder import read_json, weight_files


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # EXL2 folders often keep the index of the model that they were made from, so it only settles ties.
        self._index: dict[str, str] = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
        shards = set(self._index.values())
        paths = sorted(weight_files(folder), key=lambda path: path.name in shards)
        self._opened = {path: self._open(path) for path in paths}
        self._files: dict[str, Path] = {}
        for path, file in self._opened.items():
            self._files |= dict.fromkeys(file.keys(), path)
        self.size_bytes = sum(path.stat().st_size for path in set(self._files.values()))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def names(self) -> Iterable[str]:
        return self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            shard = self._index.get(name)
            hint = f" Its file, {shard}, is missing." if shard and not (self._folder / shard).exists() else ""
            raise ModelError(f"{self._folder} has no tensor {name}.{hint}")
        # The copy reads the file now, on this thread, and does not keep its mapping alive.
        tensor: Tensor = self._opened[self._files[name]].get_tensor(name).clone()
        if shape and tensor.shape != shape:
            raise self.mismatch(name, tuple(tensor.shape), shape)
        return tensor

    def mismatch(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> ModelError:
        return ModelError(f"{name} in {self._files[name]} has shape {found}, but config.json implies {expected}.")

    @staticmethod
    def _open(path: Path) -> safe_open:
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is damaged or incomplete: {error}") from None
