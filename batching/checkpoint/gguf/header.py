"""The GGUF container. The gguf package's own reader takes half a minute over a large vocabulary."""

import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from batching.errors import ModelError

_AGAIN = "Download it again."
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_CHUNK_BYTES = 1 << 18
_EARLY_MXFP4 = 4  # Ollama took this retired number before ggml had the type


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """Where one tensor is."""

    path: Path
    offset: int
    size_bytes: int
    type_name: str
    shape: tuple[int, ...]  # in torch's order, so the inputs come last
    adjacent_nibbles: bool  # of Ollama's early MXFP4: a byte holds weights 2i and 2i + 1, not i and i + 16

    def read(self) -> bytearray:
        data = bytearray(self.size_bytes)
        self.read_into(memoryview(data))
        return data

    def read_into(self, data: memoryview) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                complete = file.readinto(data) == len(data)
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error}") from None
        if not complete:
            raise ModelError(f"{self.path} was cut short while it was being read. {_AGAIN}")


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _Cursor:
    """It reads as far into a file as it has to. A mapping would end the process if the file were cut short."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._data = file, bytearray(file.read(4))
        self.file_bytes = os.fstat(file.fileno()).st_size
        self.place = 4

    @property
    def is_gguf(self) -> bool:
        return self._data[:4] == b"GGUF"

    def _reach(self, place: int) -> int:
        """Returns how far it has read."""
        if len(self._data) < place <= self.file_bytes:
            self._data += self._file.read(max(place - len(self._data), _CHUNK_BYTES))
        if len(self._data) < place:
            raise ValueError("a value runs past its end")
        return len(self._data)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self._reach(self.place + layout.size)
        values = layout.unpack_from(self._data, self.place)
        self.place += layout.size
        return values

    def strings(self, count: int = 1) -> list[str]:
        # This loop is nearly all of the time, hence the locals.
        data, place, length_at, found = self._data, self.place, struct.Struct("<Q").unpack_from, []
        end = len(data)
        for _ in range(count):
            start = place + 8
            if start > end:
                end = self._reach(start)
            place = start + length_at(data, place)[0]
            if place > end:
                end = self._reach(place)
            found.append(data[start:place].decode("utf-8", "replace"))
        self.place = place
        return found

    def values(self, kind: int, count: int = 1) -> Sequence[Any]:
        if kind == _ARRAY:
            return [self.values(*self.numbers("I"), *self.numbers("Q")) for _ in range(count)]
        return self.strings(count) if kind == _STRING else self.numbers(_NUMBERS[kind], count)


def read_header(parts: Sequence[Path]) -> Header:
    """Of a model in one file or several. Raises unless every tensor is there, whole."""
    if len(parts) > 1 and (missing := [part.name for part in parts if not part.is_file()]):
        raise ModelError(f"{parts[0].parent} lacks {', '.join(missing)}. Download all {len(parts)} parts of the model.")
    headers = [_read_file(part) for part in parts]
    metadata, tensors = headers[0].metadata, {name: each for part in headers for name, each in part.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ModelError(f"{parts[0]} is one of {count} parts, whose names must end as in -00001-of-{count:0>5}.gguf.")
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelError(f"The parts of {parts[0]} do not belong together. Download them again.")
    return Header(metadata, tensors)


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            cursor = _Cursor(file)
            if not cursor.is_gguf:
                raise ModelError(f"{path} is not a GGUF file. Name one, or a model's folder.")
            header, size = _parse(path, cursor), cursor.file_bytes
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}") from None
    except (struct.error, ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        raise ModelError(f"{path} is damaged or incomplete: its header cannot be read. {_AGAIN}") from None
    if (needed := max((each.offset + each.size_bytes for each in header.tensors.values()), default=0)) > size:
        raise ModelError(f"{path} is incomplete: it has {size:,} of {needed:,} bytes. {_AGAIN}")
    return header


def _parse(path: Path, cursor: _Cursor) -> Header:
    import gguf  # brings numpy, which --help should not wait for

    if (version := cursor.numbers("I")[0]) not in (2, 3):
        raise ModelError(f"{path} has GGUF version {version}. Download a little-endian file of version 2 or 3.")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = {cursor.strings()[0]: cursor.values(*cursor.numbers("I"))[0] for _ in range(key_count)}
    listed: list[tuple[Any, ...]] = [
        (*cursor.strings(), cursor.numbers("Q", *cursor.numbers("I")), *cursor.numbers("I"), *cursor.numbers("Q"))
        for _ in range(tensor_count)
    ]
    start = cursor.place + -cursor.place % metadata.get("general.alignment", 32)
    tensors, types = {}, {kind.value: kind for kind in gguf.GGML_QUANT_SIZES}
    if metadata.get("general.architecture") == "gptoss":
        types[_EARLY_MXFP4] = gguf.GGMLQuantizationType.MXFP4
    for name, sizes, number, offset in listed:
        if number not in types:
            raise ModelError(f"{name} in {path} has the unknown ggml type {number}. Download another, such as Q4_K_M.")
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[types[number]]
        if not all(sizes) or sizes[0] % block_weights:
            raise ValueError("a tensor is not made of whole blocks")
        size_bytes = math.prod(sizes) // block_weights * block_bytes
        tensors[name] = GgufTensor(
            path, start + offset, size_bytes, types[number].name, sizes[::-1], number == _EARLY_MXFP4
        )
    return Header(metadata, tensors)
