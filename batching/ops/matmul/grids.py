"""The GPU layout of ggml's grid types (IQ1, IQ2 and IQ3), which takes exactly the file's bytes.

Units and steps are those of planes.py. In each step, lane 4g + t holds inputs 32t to 32t + 31 of outputs g and g + 8,
so it shares no index, sign or small scale with another lane. The fields of those 32 weights make a *record*: signs,
small scales, the directions of IQ1's shifts, then indices. A record is cut into planes of 64, 32, ... bits, the widest
first, and a step holds each plane of its 64 records side by side. After a unit's steps come its blocks' fp16 scales.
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
from batching.ops.quantized import BLOCK_ROWS, Blocks

_RECORD_WEIGHTS = 32


@dataclass(frozen=True)
class GridKind:
    """What a grid type's branch of the kernel is compiled for. Counts are those of one record."""

    sign_bits: int  # 28 leave out every eighth sign, which follows from parity
    scales: int
    scale_bits: int
    shifts: int
    indices: int
    index_bits: int
    first_word: int  # of its grid in `lookup_table`
    bf16: bool

    @property
    def record_bits(self) -> int:
        return self.sign_bits + self.scales * self.scale_bits + self.shifts + self.indices * self.index_bits


class _Fields(NamedTuple):
    """Each is int32, with a row for each block. Signs come as a number for each eight weights."""

    indices: Tensor
    scales: Tensor
    signs: Tensor | None = None
    shifts: Tensor | None = None


def _split(numbers: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each number, in order."""
    places = torch.arange(0, bits * count, bits, dtype=torch.int32, device=numbers.device)
    return (numbers[..., None] >> places & (1 << bits) - 1).flatten(-2)


def _numbers(data: Tensor, size: int) -> Tensor:
    """Little-endian, of `size` bytes each."""
    return _join(data.unflatten(-1, (-1, size)), 8)


def _join(fields: Tensor, bits: int) -> Tensor:
    places = torch.arange(0, bits * fields.shape[-1], bits, dtype=torch.int32, device=fields.device)
    return (fields << places).sum(-1, dtype=torch.int32)


# Each of these takes [blocks, bytes] of int32.


def _iq1_s(blocks: Tensor) -> _Fields:
    words = _numbers(blocks[:, 34:], 2)
    return _Fields(blocks[:, 2:34] | _split(words, 3, 4) << 8, words >> 12 & 7, shifts=words >> 15)


def _iq1_m(blocks: Tensor) -> _Fields:
    high, scales = _split(blocks[:, 32:48], 4, 2), _split(_numbers(blocks[:, 48:], 2), 3, 4)
    return _Fields(blocks[:, :32] | (high & 7) << 8, scales, shifts=high >> 3)


def _iq2_xxs(blocks: Tensor) -> _Fields:
    groups = blocks[:, 2:].unflatten(1, (8, 8))
    words = _numbers(groups[..., 4:], 4)
    return _Fields(groups[..., :4], words >> 28 & 15, _split(words, 7, 4))


def _iq2_xs(blocks: Tensor) -> _Fields:
    codes = _numbers(blocks[:, 2:66], 2)
    return _Fields(codes & 511, _split(blocks[:, 66:], 4, 2), codes >> 9)


def _iq2_s(blocks: Tensor) -> _Fields:
    indices = blocks[:, 2:34] | _split(blocks[:, 66:74], 2, 4) << 8
    return _Fields(indices, _split(blocks[:, 74:], 4, 2), blocks[:, 34:66])


def _iq3_xxs(blocks: Tensor) -> _Fields:
    words = _numbers(blocks[:, 66:], 4)
    return _Fields(blocks[:, 2:66], words >> 28 & 15, _split(words, 7, 4))


def _iq3_s(blocks: Tensor) -> _Fields:
    indices = blocks[:, 2:66] | _split(blocks[:, 66:74], 1, 8) << 8
    return _Fields(indices, _split(blocks[:, 106:], 4, 2), blocks[:, 74:106])


class _Type(NamedTuple):
    read: Callable[[Tensor], _Fields]
    record: tuple[int, int, int, int, int, int]  # the first fields of its GridKind
    boost: int  # the table holds magnitudes this many times as large, to fill a byte
    unit: float  # a weight is unit * block scale * (2 * small scale + 1) * what the kernel makes of the entry


# The kernel reads a magnitude's byte as a subnormal fp16, which is 2 ** 24 times too small, and IQ1's entries doubled.
_TYPES = {
    "IQ1_S": _Type(_iq1_s, (0, 1, 3, 1, 4, 11), 1, 1 / 2),
    "IQ1_M": _Type(_iq1_m, (0, 2, 3, 4, 4, 11), 1, 1 / 2),
    "IQ2_XXS": _Type(_iq2_xxs, (28, 1, 4, 0, 4, 8), 4, 2**24 / 4 / 8),
    "IQ2_XS": _Type(_iq2_xs, (28, 2, 4, 0, 4, 9), 4, 2**24 / 4 / 8),
    "IQ2_S": _Type(_iq2_s, (32, 2, 4, 0, 4, 10), 4, 2**24 / 4 / 8),
    "IQ3_XXS": _Type(_iq3_xxs, (28, 1, 4, 0, 8, 8), 4, 2**24 / 4 / 4),
    "IQ3_S": _Type(_iq3_s, (32, 1, 4, 0, 8, 9), 16, 2**24 / 16),
}


@cache
def _grid_words() -> dict[str, Tensor]:
    """IQ1_M has IQ1_S's grid."""
    with torch.device("cpu"):
        ternary = grid_of("IQ1_S").int() & 3
        # Weights 2k and 2k + 1 go to the word's halves, 2k bits from the top. There, 01 and 11 read as 2.0 and -2.0.
        places = torch.tensor([14 - weight // 2 * 2 + weight % 2 * 16 for weight in range(8)], dtype=torch.int32)
        words = {"IQ1_S": (ternary << places).sum(1, dtype=torch.int32)}
        for name, form in _TYPES.items():
            if not name.startswith("IQ1"):
                words[name] = (grid_of(name).byte() * form.boost).flatten().view(torch.int32)
    return words


def lookup_table() -> Tensor:
    """All grids, 25 KiB on the host. One type's is at most 8 KiB, and stays in a multiprocessor's first cache."""
    return torch.cat(list(_grid_words().values()))


def kind(matrix: Blocks, dtype: torch.dtype) -> GridKind:
    grids = _grid_words()
    place = list(grids).index(matrix.type_name.replace("IQ1_M", "IQ1_S"))
    first_word = sum(map(len, list(grids.values())[:place]))
    return GridKind(*_TYPES[matrix.type_name].record, first_word, dtype == torch.bfloat16)


def unit_words(matrix: Blocks) -> int:
    return UNIT * matrix.data.shape[1] // 4


def _block_scales(matrix: Blocks) -> Tensor:
    """[outputs, blocks] float32."""
    blocks = matrix.data.unflatten(1, (-1, block_size(matrix.type_name)[1]))
    if matrix.type_name == "IQ1_M":  # its scale lies in the top nibbles of the last four words
        halves: Tensor = blocks[..., 49::4] >> 4 | blocks[..., 51::4] & 240
    else:
        halves = blocks[..., :2].clone(memory_format=torch.contiguous_format)
    return halves.view(torch.float16).flatten(1).float()


def gain(matrix: Blocks) -> float:
    """A power of two that is taken out of the block scales, to leave the largest group's scale just within fp16."""
    largest = float(_block_scales(matrix).abs().max())
    return 2.0 ** (math.frexp(largest)[1] - 10) * _TYPES[matrix.type_name].unit


@cache
def _sign_places(sign_bits: int, device: torch.device) -> Tensor:
    """For the signs of eight weights as the file has them, their bits in a record: one in each nibble.

    A byte has the signs of weights j and j + 4. Where the eighth is left out, a nibble holds the parity of the signs
    up to its own. The kernel then gets all eight back from the differences of neighbours.
    """
    with torch.device("cpu"):
        signs = _split(torch.arange(256, dtype=torch.int32)[:, None], 1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]]
        return _join(signs if sign_bits == 32 else signs[:, :7].cumsum(1, dtype=torch.int32) & 1, 4).to(device)


def _records(matrix: Blocks, form: GridKind) -> Tensor:
    """[outputs * inputs / 32, words] int32."""
    fields = _TYPES[matrix.type_name].read(matrix.data.reshape(-1, block_size(matrix.type_name)[1]).int())
    count = len(matrix.data) * matrix.inputs // _RECORD_WEIGHTS
    words = fields.indices.new_zeros(count, -(-form.record_bits // 32))
    if fields.signs is not None:
        words[:, 0] = _join(_sign_places(form.sign_bits, words.device)[fields.signs.reshape(count, 4)], 1)
    start = form.sign_bits
    for values, bits in (fields.scales, form.scale_bits), (fields.shifts, 1), (fields.indices, form.index_bits):
        for field in () if values is None else values.reshape(count, -1).unbind(1):
            word, place = divmod(start, 32)
            words[:, word] |= field << place
            if place + bits > 32:
                words[:, word + 1] |= field >> 32 - place
            start += bits
    return words


def repack(matrix: Blocks, gain: float) -> list[Tensor]:
    """The parts of each unit, [units, words]."""
    matrix = replace(matrix, data=F.pad(matrix.data, (0, 0, 0, -len(matrix.data) % UNIT)))
    form, units = kind(matrix, torch.float16), len(matrix.data) // UNIT
    # [unit, upper, g, step, t, word] to [unit, step, (g, t, upper), word]
    records = _records(matrix, form).view(units, 2, 8, matrix.inputs // STEP, 4, -1)
    records = records.permute(0, 3, 2, 4, 1, 5).flatten(2, 4)
    planes, start = [], 0
    for bits in (64, 32, 16, 8, 4, 2):
        if not form.record_bits & bits:
            continue
        if bits >= 32:
            planes.append(records[..., start // 32 : (start + bits) // 32].flatten(2))
        else:
            narrow = records[..., start // 32] >> start % 32 & (1 << bits) - 1
            planes.append(_join(narrow.unflatten(2, (-1, 32 // bits)), bits))
        start += bits
    scales = (_block_scales(matrix) * (_TYPES[matrix.type_name].unit / gain)).half()
    scales = scales.view(units, 2, 8, matrix.inputs // BLOCK_ROWS).permute(0, 3, 2, 1).contiguous()
    return [torch.cat(planes, dim=2).flatten(1), scales.view(torch.int32).flatten(1)]
