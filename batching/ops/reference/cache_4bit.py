"""The format of `--cache-4bit`: a head's vector is rotated, then rounded to small codes that share one peak.

A value's code has 4 bits. A key's has a fifth, as its error moves a score, which the softmax then exponentiates.
A number is `peak * (code / zero - 1)`, where `zero` is the middle code. The peak's sign puts the vector's largest
magnitude on code 0, which has no counterpart on the other side.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

KEY_ZERO = 16
VALUE_ZERO = 8
WORD_CODES = 8
PEAK_DTYPE = torch.bfloat16  # it has the range of float32, and the codes make up for its rounding


class Packed(NamedTuple):
    """Packed vectors are rows of the cache's tensors."""

    words: Tensor  # [vectors, dim / 8] int32: the low four bits of eight codes
    peaks: Tensor  # [vectors, 1]
    top_bits: Tensor | None  # [vectors, dim / 8] uint8: their fifth bits, in order from the lowest


def hadamard_block(dim: int) -> int:
    """A head is rotated in blocks of the largest power of two that divides it."""
    return dim & -dim


def hadamard(x: Tensor) -> Tensor:
    """Rotates the last axis, in float32, which spreads its outliers evenly. It is its own inverse."""
    block = hadamard_block(x.shape[-1])
    return (x.float().reshape(-1, block) @ _hadamard_matrix(block, x.device)).view(x.shape)


def pack(x: Tensor, zero: int) -> Packed:
    """Rounds [vectors, dim], with KEY_ZERO or VALUE_ZERO."""
    lowest, highest = x.aminmax(dim=1, keepdim=True)
    peaks = torch.where(highest > -lowest, -highest, -lowest).to(PEAK_DTYPE)
    to_code = torch.where(peaks == 0, 0, zero / peaks.float())
    codes = (x * to_code + (zero + 0.5)).floor().clamp(0, 2 * zero - 1).int().unflatten(1, (-1, WORD_CODES))
    members, shifts = _places(x.device)
    words = ((codes & 15) << shifts).sum(2).int()
    top_bits = (codes >> 4 << members).sum(2).byte() if zero == KEY_ZERO else None
    return Packed(words, peaks, top_bits)


def unpack(packed: Packed) -> Tensor:
    """To [vectors, dim] in float32, still rotated."""
    members, shifts = _places(packed.words.device)
    codes = packed.words[:, :, None] >> shifts & 15
    zero = VALUE_ZERO
    if packed.top_bits is not None:
        codes |= (packed.top_bits[:, :, None] >> members & 1) << 4
        zero = KEY_ZERO
    return (codes.flatten(1) - zero) * (packed.peaks.float() / zero)


def _places(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each code's index in its word, and its first bit. Neighbours lie 16 bits apart, for a GPU to take in pairs."""
    members = torch.arange(WORD_CODES, dtype=torch.int32, device=device)
    return members, members // 2 * 4 + members % 2 * 16


@cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """Sylvester's, made orthonormal."""
    matrix = torch.full((1, 1), size**-0.5, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat((torch.cat((matrix, matrix), dim=1), torch.cat((matrix, -matrix), dim=1)))
    return matrix
