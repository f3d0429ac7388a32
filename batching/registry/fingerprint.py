"""The identity of a model's weights, by content.

It hashes the tensor index and samples of every tensor, so it tells fine-tunes apart without reading them whole. It can
miss an edit to a few numbers. Adapters and jobs store fingerprints, so what goes into one must not change.
"""

import hashlib
import json
import os
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.safetensors.headers import read_header
from batching.checkpoint.safetensors.source import weight_files
from batching.checkpoint.source import open_source
from batching.errors import ModelError

_SAMPLES = 4  # of a tensor
_MANY_TENSORS = 4096  # past this each gets one sample, as does each expert in a stack
_SAMPLE_BYTES = 4096


class _Tensor(NamedTuple):
    """A tensor's entry says where its bytes lie."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    size_bytes: int


def fingerprint(path: Path) -> str:
    """Of a folder, or of any file of a GGUF model. It blocks."""
    source = open_source(path)
    return fingerprint_of_version(source.path, source.stamp)


@lru_cache(maxsize=1024)
def fingerprint_of_version(path: Path, stamp: int) -> str:
    """It is computed once for each stamp of the files."""
    digest = hashlib.sha256()
    try:
        with ExitStack() as stack:
            files: dict[Path, BinaryIO] = {}
            tensors = sorted(_tensors(path))
            count = _SAMPLES if len(tensors) <= _MANY_TENSORS else 1
            for tensor in tensors:
                if tensor.path not in files:
                    files[tensor.path] = stack.enter_context(_open_for_sampling(tensor.path))
                digest.update(json.dumps([tensor.name, tensor.dtype, tensor.shape]).encode())
                digest.update(_samples(files[tensor.path], tensor, count))
    except OSError as error:
        raise ModelError(f"Cannot read the weights in {path}: {error}") from None
    return digest.hexdigest()


def _tensors(path: Path) -> list[_Tensor]:
    source = open_source(path)
    if isinstance(source, GgufSource):
        return [
            _Tensor(name, each.type_name, each.shape, each.path, each.offset, each.size_bytes)
            for name, each in source.tensors.items()
        ]
    tensors = [
        _Tensor(each.name, each.dtype, each.shape, each.path, each.offset, each.size_bytes)
        for file in weight_files(path)
        for each in read_header(file)
    ]
    if not tensors:
        raise ModelError(f"{path} holds no weights.")
    return tensors


def _open_for_sampling(path: Path) -> BinaryIO:
    file = path.open("rb", buffering=0)
    if hasattr(os, "posix_fadvise"):  # read-ahead would multiply the bytes read
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    return file


def _samples(file: BinaryIO, tensor: _Tensor, count: int) -> bytes:
    """Evenly spread from the tensor's first byte to its last. A small tensor is read whole."""
    if len(tensor.shape) == 3:  # a stack of experts
        count = max(count, tensor.shape[0])
    if tensor.size_bytes <= count * _SAMPLE_BYTES:
        spans = [(0, tensor.size_bytes)]
    else:
        last_start = tensor.size_bytes - _SAMPLE_BYTES
        spans = [(last_start * place // max(1, count - 1), _SAMPLE_BYTES) for place in range(count)]
    samples = []
    for start, size_bytes in spans:
        file.seek(tensor.offset + start)
        samples.append(file.read(size_bytes))
        if len(samples[-1]) != size_bytes:
            raise ModelError(f"{tensor.path} is incomplete: it ends within {tensor.name}. Download it again.")
    return b"".join(samples)
