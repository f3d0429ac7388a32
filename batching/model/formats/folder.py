"""The tensors of a folder of safetensors files, by name."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batching.errors import ModelError
from batching.model.formats import FORMATS, Format, check_supported
from batching.ops.quantized import Matrix
from batching.registry.folder import read_json, weight_files
from batching.registry.source import Source


class FolderCheckpoint:
    def __init__(self, source: Source) -> None:
        self._folder = folder = source.path
        self._quantization = source.config.get("quantization_config") or {}
        check_supported(self._quantization)
        # EXL2 folders often keep the index of the model that they were made from, so it only settles ties.
        self._index: dict[str, str] = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
        shards = set(self._index.values())
        paths = sorted(weight_files(folder), key=lambda path: path.name in shards)
        self._opened = {path: self._open(path) for path in paths}
        self._files: dict[str, Path] = {}
        for path, file in self._opened.items():
            self._files |= dict.fromkeys(file.keys(), path)
        self.size_bytes = sum(path.stat().st_size for path in set(self._files.values()))
        markers = {format.required[0]: name for name, format in FORMATS.items()}
        self.formats = frozenset(filter(None, (markers.get(name.rpartition(".")[2]) for name in self._files)))

    def __contains__(self, name: str) -> bool:
        return name in self._files or (name.endswith(".weight") and bool(self._format(name.removesuffix(".weight"))))

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        if (format := self._format(name)) is None:
            weight = self.read(f"{name}.weight", outputs, inputs)
            return lambda device: weight
        parts = [*format.required, *(part for part in format.optional if f"{name}.{part}" in self._files)]
        tensors = {part: self.read(f"{name}.{part}") for part in parts}

        def decode(device: torch.device) -> Matrix:
            try:
                matrix = format.decode({part: t.to(device) for part, t in tensors.items()}, inputs, self._quantization)
            except ModelError as error:
                raise ModelError(f"{name}: {error}") from None
            if matrix.inputs != inputs or not 0 <= matrix.outputs - outputs < 32:  # EXL2 pads its outputs
                raise self.mismatch(f"{name}.{parts[0]}", (matrix.inputs, matrix.outputs), (inputs, outputs))
            return matrix

        return decode

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        block, _, projection = name.rpartition(".")
        stored = [self.matrix(f"{block}.{index}.{projection}", inputs, outputs) for index in range(count)]
        return lambda device: [decode(device) for decode in stored]

    def _format(self, name: str) -> Format | None:
        return next((format for format in FORMATS.values() if f"{name}.{format.required[0]}" in self._files), None)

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
