"""Parses a GGUF file's header. The gguf package's own reader takes half a minute over a large vocabulary."""

import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from batching.checkpoint.file_range import FileRange
from batching.errors import ModelError

_DOWNLOAD_AGAIN = "Download it again."
# The types of metadata values, with the struct format of those that are numbers.
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_CHUNK_BYTES = 1 << 18
EARLY_MXFP4 = 4  # Ollama took this retired type number before ggml had one for MXFP4


@dataclass(frozen=True, slots=True)
class GgufTensor(FileRange):
    """A GgufTensor says where in a file one tensor is, and of which type."""

    type_name: str
    shape: tuple[int, ...]  # in torch's order, so the inputs come last
    adjacent_nibbles: bool = False  # Ollama's early MXFP4: a byte holds weights 2i and 2i + 1, not i and i + 16


@dataclass(frozen=True, slots=True)
class Header:
    """A Header holds a model's metadata and its tensors' locations, under the names that the file has."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _TensorInfo(NamedTuple):
    """A _TensorInfo is one entry of the header's list of tensors."""

    name: str
    dimensions: tuple[int, ...]  # in ggml's order, so the inputs come first
    type_number: int
    offset: int  # from the start of the tensors' data


class _Reader:
    """A _Reader reads as far into a file as it has to. With mmap, a file that is cut short would end the process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.file_bytes = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._data = bytearray(file.read(4))
        self.is_gguf = self._data == b"GGUF"
        self.position = 4

    def _read_up_to(self, position: int) -> int:
        """Returns how far it has read."""
        if len(self._data) < position <= self.file_bytes:
            self._data += self._file.read(max(position - len(self._data), _CHUNK_BYTES))
        if len(self._data) < position:
            raise ValueError("a value runs past its end")
        return len(self._data)

    def numbers(self, format: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{format}")
        self._read_up_to(self.position + layout.size)
        values = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return values

    def uint32(self) -> int:
        return int(self.numbers("I", 1)[0])

    def uint64(self) -> int:
        return int(self.numbers("Q", 1)[0])

    def strings(self, count: int) -> list[str]:
        # This loop is nearly all of the time, hence the locals.
        data = self._data
        position = self.position
        unpack_length = struct.Struct("<Q").unpack_from
        end = len(data)
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end:
                end = self._read_up_to(start)
            position = start + unpack_length(data, position)[0]
            if position > end:
                end = self._read_up_to(position)
            strings.append(data[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings

    def values(self, value_type: int, count: int) -> Sequence[Any]:
        if value_type == _STRING:
            return self.strings(count)
        if value_type == _ARRAY:
            return [self.values(value_type=self.uint32(), count=self.uint64()) for _ in range(count)]
        return self.numbers(_NUMBER_FORMATS[value_type], count)

    def key_and_value(self) -> tuple[str, Any]:
        [key] = self.strings(1)
        [value] = self.values(value_type=self.uint32(), count=1)
        return key, value

    def tensor_info(self) -> _TensorInfo:
        [name] = self.strings(1)
        dimensions = self.numbers("Q", count=self.uint32())
        return _TensorInfo(name, dimensions, type_number=self.uint32(), offset=self.uint64())


def read_header(parts: Sequence[Path]) -> Header:
    """Reads the header of a model in one file or several. Raises unless every tensor is there, whole."""
    missing = [part.name for part in parts if not part.is_file()]
    if missing and len(parts) > 1:
        raise ModelError(f"{parts[0].parent} lacks {', '.join(missing)}. Download all {len(parts)} parts of the model.")
    headers = [_read_file(part) for part in parts]
    metadata = headers[0].metadata
    tensors = {name: stored for header in headers for name, stored in header.tensors.items()}
    count = metadata.get("split.count") or 1
    if count != len(parts):
        raise ModelError(f"{parts[0]} is one of {count} parts, whose names must end as in -00001-of-{count:0>5}.gguf.")
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelError(f"The parts of {parts[0]} do not belong together. Download them again.")
    return Header(metadata, tensors)


def unknown_type(name: str, path: Path, type_number: int) -> ModelError:
    return ModelError(f"{name} in {path} has the unknown ggml type {type_number}. Download another, such as Q4_K_M.")


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(path, file)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}") from None


def parse_header(path: Path, file: BinaryIO) -> Header:
    """Of one open file, which may be a remote one."""
    reader = _Reader(file)
    if not reader.is_gguf:
        raise ModelError(f"{path} is not a GGUF file. Name one, or a model's folder.")
    try:
        header = _parse(path, reader)
    except (struct.error, ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        raise ModelError(f"{path} is damaged or incomplete: its header cannot be read. {_DOWNLOAD_AGAIN}") from None
    needed_bytes = max((stored.offset + stored.size_bytes for stored in header.tensors.values()), default=0)
    if needed_bytes > reader.file_bytes:
        raise ModelError(
            f"{path} is incomplete: it has {reader.file_bytes:,} of {needed_bytes:,} bytes. {_DOWNLOAD_AGAIN}"
        )
    return header


def _parse(path: Path, reader: _Reader) -> Header:
    import gguf  # brings numpy, which --help should not wait for

    version = reader.uint32()
    if version not in (2, 3):
        raise ModelError(f"{path} has GGUF version {version}. Download a little-endian file of version 2 or 3.")
    tensor_count = reader.uint64()
    key_count = reader.uint64()
    metadata = dict(reader.key_and_value() for _ in range(key_count))
    infos = [reader.tensor_info() for _ in range(tensor_count)]
    padding = -reader.position % metadata.get("general.alignment", 32)
    data_start = reader.position + padding

    ggml_types = {ggml_type.value: ggml_type for ggml_type in gguf.GGML_QUANT_SIZES}
    ggml_types[EARLY_MXFP4] = gguf.GGMLQuantizationType.MXFP4  # `standardize` refuses it in other architectures
    tensors = {}
    for info in infos:
        if info.type_number not in ggml_types:
            raise unknown_type(info.name, path, info.type_number)
        ggml_type = ggml_types[info.type_number]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        if not all(info.dimensions) or info.dimensions[0] % block_weights:
            raise ValueError("a tensor is not made of whole blocks")
        tensors[info.name] = GgufTensor(
            path,
            offset=data_start + info.offset,
            size_bytes=math.prod(info.dimensions) // block_weights * block_bytes,
            type_name=ggml_type.name,
            shape=info.dimensions[::-1],
            adjacent_nibbles=info.type_number == EARLY_MXFP4,
        )
    return Header(metadata, tensors)
