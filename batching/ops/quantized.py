"""The one description of a quantized matrix that every format is read into, and that every matmul is built from.

A quantized matrix has a row for each input and a column for each output. A *field* is the few bits that are stored for
one weight, and a *word* is an int32 that holds several fields.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from batching.ops.trellis import Trellis

BLOCK_ROWS = 256  # the rows that share a block scale, as in a super-block of ggml's K-quants
# The codebook of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
# The codebook of float8_e4m3fn. Its two NaNs are never a weight.
FP8 = tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().nan_to_num().tolist())
_SLICE_WEIGHTS = 1 << 23  # few enough to dequantize at once


def unpack(words: Tensor, bits: int) -> Tensor:
    """[words, n] int32 to [fields, n] uint8. Each column is one little-endian bit stream."""
    word_bytes = words.contiguous().flatten().view(torch.uint8).view(*words.shape, 4)
    stream = word_bytes.mT.flatten(0, 1)  # [bytes, n]
    first_bit = torch.arange(len(words) * 32 // bits, device=words.device) * bits
    index = first_bit // 8
    shift = (first_bit % 8).byte()[:, None]
    values = stream.index_select(0, index) >> shift
    if 8 % bits:  # a field may continue in the next byte
        next_index = (index + 1).clamp(max=len(stream) - 1)
        values |= stream.index_select(0, next_index) << 1 << (7 - shift)
    return values.bitwise_and_((1 << bits) - 1)


def pack(values: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack`."""
    first_bit = torch.arange(len(values), device=values.device, dtype=torch.int32) * bits
    index = first_bit // 32
    shift = (first_bit % 32)[:, None]
    words = values.new_zeros(len(values) * bits // 32 + 1, values.shape[1], dtype=torch.int32)
    words.index_add_(0, index, values.int() << shift)
    if 32 % bits:  # a field may continue in the next word
        words.index_add_(0, index + 1, values.int() >> (32 - shift).clamp(max=bits))
    return words[:-1]


@dataclass(frozen=True, slots=True)
class Run:
    """A Run is a range of a matrix's rows that have one bit width and one group size. The last group may be short.

    A GPTQ or AWQ matrix is a single run. EXL2 mixes bit widths within a matrix, and so has several.

    A weight is value * scale - minimum, where the value is `field - zero`, or else `codebook[field]`. With
    `block_scales`, a group's scale and minimum are small integers, which each block of 256 rows multiplies by its own.
    """

    bits: int
    group_size: int
    words: Tensor  # [rows * bits / 32, outputs] int32
    scales: Tensor  # [groups, outputs], any float type, or int8
    zeros: Tensor | None = None  # [groups, outputs] uint8; None means 2 ** (bits - 1), or 0 where there are minimums
    minimums: Tensor | None = None  # as the scales
    block_scales: Tensor | None = None  # [blocks, outputs] float16
    block_minimums: Tensor | None = None
    codebook: tuple[float, ...] | None = None  # 16 values, or FP8
    fp8_scales: bool = False  # whether each scale is an unsigned E4M3 number, which a kernel may hold in a byte

    @property
    def rows(self) -> int:
        return len(self.words) * 32 // self.bits

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By attribute name. Each has one column for each output."""
        attributes = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}

    @property
    def layout(self) -> Hashable:
        """Equal for runs whose columns can be concatenated."""
        return self.bits, self.group_size, self.rows, tuple(self.tensors), self.codebook, self.fp8_scales

    @property
    def is_gptq_like(self) -> bool:
        """Whether a weight is just (field - zero) * scale."""
        return self.minimums is None and self.block_scales is None and self.codebook is None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Run":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed)

    def columns(self, chosen: slice | Tensor) -> "Run":
        return self.map(lambda tensor: tensor[:, chosen])

    def times(self, factors: Tensor) -> "Run":
        """With each output's weights multiplied by its factor, which widens the scales to float32."""
        names = ("scales", "minimums") if self.block_scales is None else ("block_scales", "block_minimums")
        scaled: dict[str, Any] = {name: each.float() * factors for name, each in self.tensors.items() if name in names}
        return replace(self, fp8_scales=False, **scaled)

    def dequantize(self) -> Tensor:
        """[rows, outputs] float32."""
        rows = torch.arange(self.rows, device=self.words.device)
        groups = rows // self.group_size

        def per_row(per_group: Tensor, per_block: Tensor | None) -> Tensor:
            factor = 1 if per_block is None else per_block[rows // BLOCK_ROWS]
            return per_group[groups].float() * factor

        values = unpack(self.words, self.bits)
        if self.codebook:
            values = codebook_tensor(self.codebook, rows.device)[values.int()]
        elif self.minimums is None:
            zeros = 1 << (self.bits - 1) if self.zeros is None else self.zeros[groups]
            values = values.float() - zeros
        weights = values * per_row(self.scales, self.block_scales)
        if self.minimums is None:
            return weights
        return weights - per_row(self.minimums, self.block_minimums)


@cache  # a CUDA graph cannot capture the copy to the device
def codebook_tensor(codebook: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(codebook, dtype=torch.float32, device=device)


@dataclass(frozen=True, slots=True)
class GgmlBlocks:
    """GgmlBlocks are a matrix in one of ggml's types, exactly as a GGUF file holds it."""

    type_name: str
    data: Tensor  # [outputs, bytes] uint8
    inputs: int
    decode: Callable[["GgmlBlocks"], Run]
    # [outputs] float32, which multiply the weights, as in NVFP4. They differ only from expert to expert.
    global_scales: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "GgmlBlocks":
        global_scales = None if self.global_scales is None else change(self.global_scales)
        return replace(self, data=change(self.data), global_scales=global_scales)

    def columns(self, chosen: slice | Tensor) -> "GgmlBlocks":
        return self.map(lambda tensor: tensor[chosen])


@dataclass(frozen=True)
class QuantizedMatrix:
    """This is a quantized matrix of any format.

    Kernels that know ggml's types take its `blocks`, if it has them. The others take its `runs`. An EXL3 matrix has
    neither, and kernels of its own take its `trellis`.
    """

    stored: tuple[Run, ...] | GgmlBlocks | Trellis
    order: Tensor | None  # [inputs] int32, as from GPTQ's act-order: stored row i multiplies input order[i]
    # An EXL2 file's own tensors, which exllamav2's kernels take as they are.
    exl2: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def blocks(self) -> GgmlBlocks | None:
        return self.stored if isinstance(self.stored, GgmlBlocks) else None

    @property
    def trellis(self) -> Trellis | None:
        return self.stored if isinstance(self.stored, Trellis) else None

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """GgmlBlocks are decoded on first use. Those of a grid type grow to 8 bits."""
        if isinstance(self.stored, GgmlBlocks):
            return (self.stored.decode(self.stored),)
        if isinstance(self.stored, Trellis):
            raise TypeError("An EXL3 matrix has no runs.")
        return self.stored

    @property
    def global_scales(self) -> Tensor | None:
        return self.blocks.global_scales if self.blocks else None

    @property
    def unscaled(self) -> "QuantizedMatrix":
        """Without its global scales, for a kernel that applies those to its sums."""
        return self._without_global_scales or self

    @cached_property  # so that its runs are decoded once; a matrix that cached itself would be freed late
    def _without_global_scales(self) -> "QuantizedMatrix | None":
        if self.blocks is None or self.global_scales is None:
            return None
        return QuantizedMatrix(replace(self.blocks, global_scales=None), self.order)

    @property
    def inputs(self) -> int:
        return sum(run.rows for run in self.stored) if isinstance(self.stored, tuple) else self.stored.inputs

    @property
    def outputs(self) -> int:
        if self.trellis:
            return self.trellis.outputs
        return len(self.blocks.data) if self.blocks else self.runs[0].words.shape[1]

    @property
    def layout(self) -> Hashable:
        """Equal for matrices that the same kernel serves. The columns of all but EXL3's can then be concatenated."""
        if self.trellis:
            return self.trellis.codebook, self.trellis.bits, self.inputs
        if self.blocks:
            return self.blocks.type_name, self.inputs, self.global_scales is None
        return tuple(run.layout for run in self.runs)

    def dequantize(self, columns: slice = slice(None)) -> Tensor:
        """[inputs, columns] float32, with rows in stored order."""
        if self.trellis:
            return self.trellis.columns(columns).dequantize()
        return torch.cat([run.dequantize() for run in self.columns(columns).runs])

    def columns(self, chosen: slice | Tensor) -> "QuantizedMatrix":
        if isinstance(self.stored, tuple):
            return QuantizedMatrix(tuple(run.columns(chosen) for run in self.stored), self.order)
        return QuantizedMatrix(self.stored.columns(chosen), self.order)

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        """The same weights, with each stored tensor passed through `copy`."""
        if isinstance(self.stored, tuple):
            return QuantizedMatrix(tuple(run.map(copy) for run in self.stored), self.order)
        return QuantizedMatrix(self.stored.map(copy), self.order)

    def column_slices(self) -> list[slice]:
        """Slices that are small enough to unpack whole, each starting at a multiple of 128."""
        width = max(128, _SLICE_WEIGHTS // self.inputs // 128 * 128)
        return [slice(start, min(start + width, self.outputs)) for start in range(0, self.outputs, width)]


def concatenate(pieces: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Along the outputs. They must have one layout, and the result has no order of inputs."""
    if len(pieces) == 1:
        return pieces[0]
    all_blocks = [piece.blocks for piece in pieces if piece.blocks]
    if all_blocks:
        data = torch.cat([blocks.data for blocks in all_blocks])
        scales = [blocks.global_scales for blocks in all_blocks if blocks.global_scales is not None]
        global_scales = torch.cat(scales) if scales else None
        return QuantizedMatrix(replace(all_blocks[0], data=data, global_scales=global_scales), None)
    runs = []
    for alike in zip(*(piece.runs for piece in pieces), strict=True):
        tensors = {name: torch.cat([getattr(run, name) for run in alike], dim=1) for name in alike[0].tensors}
        runs.append(replace(alike[0], **tensors))
    return QuantizedMatrix(tuple(runs), None)


Matrix = Tensor | QuantizedMatrix  # a Tensor is [outputs, inputs]
