"""The one description of a quantized matrix that every format is read into, and that every product is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


def unpack(words: Tensor, bits: int) -> Tensor:
    """[words, n] int32 to [fields, n] uint8. Each column is one little-endian bit stream."""
    fields = len(words) * 32 // bits
    start = torch.arange(fields, device=words.device, dtype=torch.int32) * bits
    index, shift = start // 32, (start % 32)[:, None]
    values = words[index] >> shift
    if 32 % bits:  # a field may continue in the next word
        inside = (32 - shift).clamp(max=bits)
        values = values & ((1 << inside) - 1) | words[(index + 1).clamp(max=len(words) - 1)] << inside
    return (values & ((1 << bits) - 1)).to(torch.uint8)


def pack(values: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack`."""
    start = torch.arange(len(values), device=values.device, dtype=torch.int32) * bits
    index, shift = start // 32, (start % 32)[:, None]
    words = values.new_zeros(len(values) * bits // 32 + 1, values.shape[1], dtype=torch.int32)
    words.index_add_(0, index, values.int() << shift)
    if 32 % bits:
        words.index_add_(0, index + 1, values.int() >> (32 - shift).clamp(max=bits))
    return words[:-1]


@dataclass(frozen=True, slots=True)
class Run:
    """Adjacent rows of one width and group size. A weight is (field - zero) * scale; the last group may be short."""

    bits: int
    group_size: int
    words: Tensor  # [rows * bits / 32, outputs] int32
    scales: Tensor  # [groups, outputs] float16
    zeros: Tensor | None  # [groups, outputs] uint8; None means 2 ** (bits - 1)

    @property
    def rows(self) -> int:
        return len(self.words) * 32 // self.bits

    @property
    def layout(self) -> tuple[int, int, int, bool]:
        return self.bits, self.group_size, self.rows, self.zeros is not None

    def columns(self, chosen: slice) -> "Run":
        zeros = None if self.zeros is None else self.zeros[:, chosen]
        return Run(self.bits, self.group_size, self.words[:, chosen], self.scales[:, chosen], zeros)

    def dequantize(self) -> Tensor:
        groups = torch.arange(self.rows, device=self.words.device) // self.group_size
        zeros = 1 << (self.bits - 1) if self.zeros is None else self.zeros[groups]
        return (unpack(self.words, self.bits).float() - zeros) * self.scales[groups]


@dataclass(frozen=True, slots=True)
class Quantized:
    runs: tuple[Run, ...]
    order: Tensor | None  # [inputs] int32: stored row i multiplies input order[i]
    # An EXL2 file's own tensors, which exllamav2's kernels take as they are.
    exl2: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def inputs(self) -> int:
        return sum(run.rows for run in self.runs)

    @property
    def outputs(self) -> int:
        return self.runs[0].words.shape[1]

    @property
    def layout(self) -> tuple[tuple[int, int, int, bool], ...]:
        return tuple(run.layout for run in self.runs)

    def dequantize(self, columns: slice = slice(None)) -> Tensor:
        """[inputs, columns] float32, with rows in stored order."""
        return torch.cat([run.columns(columns).dequantize() for run in self.runs])

    def column_slices(self) -> list[slice]:
        """Slices that are small enough to unpack whole, each starting at a multiple of 128."""
        width = max(128, (1 << 23) // self.inputs // 128 * 128)
        return [slice(start, min(start + width, self.outputs)) for start in range(0, self.outputs, width)]
