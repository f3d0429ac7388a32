"""Reads a folder's tensors into torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.checkpoint.file_range import FileRange
from batching.checkpoint.mmap import map_bytes, read_bytes
from batching.checkpoint.safetensors.headers import TensorHeaders
from batching.errors import ModelError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorReader(TensorHeaders):
    """A TensorReader reads the tensors that it lists, and checks a shape if one is given.

    The safetensors library would map them without a lease, or hold the GIL while it reads.
    """

    def copied(self, name: str, *shape: int) -> Tensor:
        return self._tensor(name, shape, read_bytes)

    def mapped(self, name: str, *shape: int) -> Tensor:
        """It may be a view of the file, which holds a descriptor and keeps writers waiting for as long as it lives."""
        return self._tensor(name, shape, map_bytes)

    def _tensor(self, name: str, shape: tuple[int, ...], get_bytes: Callable[[FileRange], Tensor]) -> Tensor:
        stored = self[name]
        if shape and stored.shape != shape:
            raise stored.shape_error(stored.shape, shape)
        if stored.dtype not in _DTYPES:
            raise ModelError(f"{stored.name} in {stored.path} holds {stored.dtype} values, which are not supported.")
        if not stored.size_bytes:
            return torch.empty(stored.shape, dtype=_DTYPES[stored.dtype])
        self.check_file_size(stored.path)
        if stored.offset % stored.item_bytes:  # early writers did not pad the header
            get_bytes = read_bytes
        return get_bytes(stored).view(_DTYPES[stored.dtype]).view(stored.shape)
