"""The GPU layout of ggml's grid types (IQ1, IQ2 and IQ3), which takes exactly the file's bytes.

A *grid* is ggml's word for a codebook whose entries are vectors of 4 or 8 weights. Units, steps, planes and the lanes'
numbers are those of planes.py. In each step, lane 4g + t holds inputs 32t to 32t + 31 of outputs g and g + 8, so it
shares no index, sign or group scale with another lane.

The fields of those 32 weights make a *record*: signs, group scales, the directions of IQ1's shifts, then indices. A
record is cut into planes of 64, 32, ... bits, the widest first, and a step holds each plane of its 64 records side by
side. After a unit's steps come its blocks' fp16 scales.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.ggml import block_size, grid_of
from batching.ops.matmul.planes import STEP, UNIT
from batching.ops.quantized import BLOCK_ROWS, GgmlBlocks

_RECORD_WEIGHTS = 32


@dataclass(frozen=True)
class GridKind:
    """A GridKind holds the constants that the kernel's branch for a grid type is compiled with.

    Its counts are those of one record.
    """

    sign_bits: int  # 28 leave out every eighth sign, which follows from parity
    scales: int
    scale_bits: int
    shifts: int
    indices: int
    index_bits: int
    first_word: int = 0  # of its grid in `lookup_table`
    bf16: bool = False

    @property
    def record_bits(self) -> int:
        return self.sign_bits + self.scales * self.scale_bits + self.shifts + self.indices * self.index_bits


class _Fields(NamedTuple):
    """These are the fields of a matrix's blocks, in int32 with a row for each block."""

    indices: Tensor
    scales: Tensor
    signs: Tensor | None = None  # a number for each eight weights
    shifts: Tensor | None = None


def _split_bits(numbers: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each number, in order."""
    places = torch.arange(0, bits * count, bits, dtype=torch.int32, device=numbers.device)
    mask = (1 << bits) - 1
    return ((numbers[..., None] >> places) & mask).flatten(-2)


def _join_bits(fields: Tensor, bits: int) -> Tensor:
    """One number from the fields along the last axis, the first lowest."""
    places = torch.arange(0, bits * fields.shape[-1], bits, dtype=torch.int32, device=fields.device)
    return (fields << places).sum(-1, dtype=torch.int32)


def _little_endian(data: Tensor, size_bytes: int) -> Tensor:
    return _join_bits(data.unflatten(-1, (-1, size_bytes)), 8)


# Each of these readers takes [blocks, bytes] of int32, which are the bytes of the file.


def _read_iq1_s(blocks: Tensor) -> _Fields:
    words = _little_endian(blocks[:, 34:], 2)
    indices = blocks[:, 2:34] | (_split_bits(words, 3, 4) << 8)
    return _Fields(indices, scales=(words >> 12) & 7, shifts=words >> 15)


def _read_iq1_m(blocks: Tensor) -> _Fields:
    nibbles = _split_bits(blocks[:, 32:48], 4, 2)
    indices = blocks[:, :32] | ((nibbles & 7) << 8)
    scales = _split_bits(_little_endian(blocks[:, 48:], 2), 3, 4)
    return _Fields(indices, scales, shifts=nibbles >> 3)


def _read_iq2_xxs(blocks: Tensor) -> _Fields:
    groups = blocks[:, 2:].unflatten(1, (8, 8))
    words = _little_endian(groups[..., 4:], 4)
    return _Fields(indices=groups[..., :4], scales=(words >> 28) & 15, signs=_split_bits(words, 7, 4))


def _read_iq2_xs(blocks: Tensor) -> _Fields:
    codes = _little_endian(blocks[:, 2:66], 2)
    return _Fields(indices=codes & 511, scales=_split_bits(blocks[:, 66:], 4, 2), signs=codes >> 9)


def _read_iq2_s(blocks: Tensor) -> _Fields:
    indices = blocks[:, 2:34] | (_split_bits(blocks[:, 66:74], 2, 4) << 8)
    return _Fields(indices, scales=_split_bits(blocks[:, 74:], 4, 2), signs=blocks[:, 34:66])


def _read_iq3_xxs(blocks: Tensor) -> _Fields:
    words = _little_endian(blocks[:, 66:], 4)
    return _Fields(indices=blocks[:, 2:66], scales=(words >> 28) & 15, signs=_split_bits(words, 7, 4))


def _read_iq3_s(blocks: Tensor) -> _Fields:
    indices = blocks[:, 2:66] | (_split_bits(blocks[:, 66:74], 1, 8) << 8)
    return _Fields(indices, scales=_split_bits(blocks[:, 106:], 4, 2), signs=blocks[:, 74:106])


class _GridType(NamedTuple):
    """A _GridType says how one of ggml's grid types is read, and how its numbers are scaled."""

    read: Callable[[Tensor], _Fields]
    kind: GridKind
    table_factor: int  # the table holds magnitudes this many times as large, to fill a byte
    weight_factor: float  # a weight is this * block scale * (2 * group scale + 1) * what the kernel makes of the entry


# The kernel reads a magnitude's byte as a subnormal fp16, which is 2 ** 24 times too small, and IQ1's entries doubled.
_TYPES = {
    "IQ1_S": _GridType(_read_iq1_s, GridKind(0, 1, 3, 1, 4, 11), 1, 1 / 2),
    "IQ1_M": _GridType(_read_iq1_m, GridKind(0, 2, 3, 4, 4, 11), 1, 1 / 2),
    "IQ2_XXS": _GridType(_read_iq2_xxs, GridKind(28, 1, 4, 0, 4, 8), 4, 2**24 / 4 / 8),
    "IQ2_XS": _GridType(_read_iq2_xs, GridKind(28, 2, 4, 0, 4, 9), 4, 2**24 / 4 / 8),
    "IQ2_S": _GridType(_read_iq2_s, GridKind(32, 2, 4, 0, 4, 10), 4, 2**24 / 4 / 8),
    "IQ3_XXS": _GridType(_read_iq3_xxs, GridKind(28, 1, 4, 0, 8, 8), 4, 2**24 / 4 / 4),
    "IQ3_S": _GridType(_read_iq3_s, GridKind(32, 1, 4, 0, 8, 9), 16, 2**24 / 16),
}


@cache
def _grid_words() -> dict[str, Tensor]:
    """By type. IQ1_M has IQ1_S's grid."""
    with torch.device("cpu"):
        ternary = grid_of("IQ1_S").int() & 3
        # Weights 2k and 2k + 1 go to the word's halves, 2k bits from the top. There, 01 and 11 read as 2.0 and -2.0.
        places = torch.tensor([14 - weight // 2 * 2 + weight % 2 * 16 for weight in range(8)], dtype=torch.int32)
        words = {"IQ1_S": (ternary << places).sum(1, dtype=torch.int32)}
        for name, grid_type in _TYPES.items():
            if not name.startswith("IQ1"):
                words[name] = (grid_of(name).byte() * grid_type.table_factor).flatten().view(torch.int32)
    return words


def lookup_table() -> Tensor:
    """All grids, 25 KiB on the host. One type's is at most 8 KiB, and stays in a multiprocessor's L1 cache."""
    return torch.cat(list(_grid_words().values()))


def kind_of(matrix: GgmlBlocks, dtype: torch.dtype) -> GridKind:
    grid_name = matrix.type_name.replace("IQ1_M", "IQ1_S")
    first_word = 0
    for name, words in _grid_words().items():
        if name == grid_name:
            break
        first_word += len(words)
    return replace(_TYPES[matrix.type_name].kind, first_word=first_word, bf16=dtype == torch.bfloat16)


def unit_words(matrix: GgmlBlocks) -> int:
    """The size of one unit."""
    return UNIT * matrix.data.shape[1] // 4


def _block_scales(matrix: GgmlBlocks) -> Tensor:
    """[outputs, blocks] float32."""
    _, block_bytes = block_size(matrix.type_name)
    blocks = matrix.data.unflatten(1, (-1, block_bytes))
    if matrix.type_name == "IQ1_M":  # its scale lies in the top nibbles of the last four words
        scale_bytes: Tensor = (blocks[..., 49::4] >> 4) | (blocks[..., 51::4] & 240)
    else:
        scale_bytes = blocks[..., :2].clone(memory_format=torch.contiguous_format)
    return scale_bytes.view(torch.float16).flatten(1).float()


def global_scale(matrix: GgmlBlocks) -> float:
    """A power of two that is taken out of the block scales, to leave the largest group's scale just within fp16."""
    _, exponent = math.frexp(float(_block_scales(matrix).abs().max()))
    return 2.0 ** (exponent - 10) * _TYPES[matrix.type_name].weight_factor


@cache
def _sign_table(sign_bits: int, device: torch.device) -> Tensor:
    """For the signs of eight weights as the file has them, their bits in a record: one in each nibble.

    A byte has the signs of weights j and j + 4. Where the eighth is left out, a nibble holds the parity of the signs
    up to its own. The kernel then gets all eight back from the differences of neighbours.
    """
    with torch.device("cpu"):
        every_byte = torch.arange(256, dtype=torch.int32)[:, None]
        signs = _split_bits(every_byte, 1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]]
        if sign_bits != 32:
            signs = signs[:, :7].cumsum(1, dtype=torch.int32) & 1
        return _join_bits(signs, 4).to(device)


def _records(matrix: GgmlBlocks, kind: GridKind) -> Tensor:
    """[outputs * inputs / 32, words] int32."""
    _, block_bytes = block_size(matrix.type_name)
    fields = _TYPES[matrix.type_name].read(matrix.data.reshape(-1, block_bytes).int())
    count = len(matrix.data) * matrix.inputs // _RECORD_WEIGHTS
    words = fields.indices.new_zeros(count, math.ceil(kind.record_bits / 32))
    if fields.signs is not None:
        sign_table = _sign_table(kind.sign_bits, words.device)
        words[:, 0] = _join_bits(sign_table[fields.signs.reshape(count, 4)], 1)
    first_bit = kind.sign_bits
    for values, bits in (fields.scales, kind.scale_bits), (fields.shifts, 1), (fields.indices, kind.index_bits):
        if values is None:
            continue
        for field in values.reshape(count, -1).unbind(1):
            word, place = divmod(first_bit, 32)
            words[:, word] |= field << place
            if place + bits > 32:
                words[:, word + 1] |= field >> (32 - place)
            first_bit += bits
    return words


def repack(matrix: GgmlBlocks, global_scale: float) -> list[Tensor]:
    """The sections of each unit, in order. Each is [units, words]."""
    matrix = replace(matrix, data=F.pad(matrix.data, (0, 0, 0, -len(matrix.data) % UNIT)))
    grid_type = _TYPES[matrix.type_name]
    units = len(matrix.data) // UNIT
    # [unit, upper, g, step, t, word] to [unit, step, (g, t, upper), word]
    records = _records(matrix, grid_type.kind).view(units, 2, 8, matrix.inputs // STEP, 4, -1)
    records = records.permute(0, 3, 2, 4, 1, 5).flatten(2, 4)
    planes = []
    first_bit = 0
    for bits in (64, 32, 16, 8, 4, 2):
        if not grid_type.kind.record_bits & bits:
            continue
        word, place = divmod(first_bit, 32)
        if bits >= 32:
            planes.append(records[..., word : word + bits // 32].flatten(2))
        else:
            narrow = (records[..., word] >> place) & ((1 << bits) - 1)
            planes.append(_join_bits(narrow.unflatten(2, (-1, 32 // bits)), bits))
        first_bit += bits
    scales = (_block_scales(matrix) * (grid_type.weight_factor / global_scale)).half()
    scales = scales.view(units, 2, 8, matrix.inputs // BLOCK_ROWS).permute(0, 3, 2, 1).contiguous()
    return [torch.cat(planes, dim=2).flatten(1), scales.view(torch.int32).flatten(1)]
