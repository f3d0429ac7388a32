"""A matrix in EXL3, the trellis code of exllamav3, and its plain-torch reference.

A *tile* is 16 inputs by 16 outputs, stored as a ring of bits. Each weight adds a few bits to the ring. Its *state* is
the last 16 bits up to there, which a *codebook* hashes into a value that is close to normally distributed.

Those values are the weights in a rotated basis. With H the orthonormal Hadamard transform of each *block* of 128, the
matrix is diag(input_scales) @ H @ values @ H @ diag(output_scales). Both its sides are padded to whole blocks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 16
BLOCK = 128
BLOCK_TILES = BLOCK // TILE
WIDTHS = 1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8  # in bits for each weight


class Codebook(IntEnum):
    """A Codebook is one of exllamav3's hashes, under its name there. The values are matmul_trellis.c's."""

    THREE_INST = 0
    MCG = 1
    MUL1 = 2


# Each hash begins with state * multiplier + addend, in 32 bits.
MULTIPLIERS = {Codebook.THREE_INST: 89226354, Codebook.MCG: 0xCBAC1FED, Codebook.MUL1: 0x83DCD12D}
ADDENDS = {Codebook.THREE_INST: 64248484, Codebook.MCG: 0, Codebook.MUL1: 0}
# The first two make an fp16 of each half of that, as half & mask ^ flips, and add them.
HALF_MASK = 0x8FFF
HALF_FLIPS = 0x3B60
# MUL1 adds its four bytes to 1024, and then multiplies and adds by the fp16 numbers that have these bits.
MUL1_FACTOR = 0x1EEE
MUL1_OFFSET = 0xC931


class Segment(NamedTuple):
    """A Segment is a range of a matrix's outputs that are stored side by side, within one block."""

    stored_output: int
    output: int
    length: int


@dataclass(frozen=True, slots=True)
class Trellis:
    """A Trellis is an EXL3 matrix, or some of the outputs of one.

    A block can only be decoded whole. So a trellis keeps each block that it has an output in, and lists its outputs.
    """

    tiles: Tensor  # [stored outputs / 16, stored inputs / 16, 16 * bits] int16, each as the file has it
    input_scales: Tensor  # [stored inputs] float16
    output_scales: Tensor  # [stored outputs] float16
    codebook: Codebook
    inputs: int  # without the padding
    kept: tuple[range, ...]  # the stored outputs that are its own, in their order

    @property
    def bits(self) -> float:
        return self.tiles.shape[2] / TILE

    @property
    def outputs(self) -> int:
        return sum(map(len, self.kept))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Trellis":
        return replace(
            self,
            tiles=change(self.tiles),
            input_scales=change(self.input_scales),
            output_scales=change(self.output_scales),
        )

    def segments(self) -> Iterator[Segment]:
        output = 0
        for span in self.kept:
            for block_start in range(span.start // BLOCK * BLOCK, span.stop, BLOCK):
                start = max(span.start, block_start)
                length = min(span.stop, block_start + BLOCK) - start
                yield Segment(start, output, length)
                output += length

    def columns(self, chosen: slice | Tensor) -> "Trellis":
        if isinstance(chosen, slice) and range(self.outputs)[chosen] == range(self.outputs):
            return self
        kept = np.concatenate([np.arange(span.start, span.stop) for span in self.kept])
        kept = kept[chosen if isinstance(chosen, slice) else chosen.cpu().numpy()]
        blocks, new_blocks = np.unique(kept // BLOCK, return_inverse=True)
        block_spans = _as_ranges(blocks)
        return replace(
            self,
            tiles=_take(self.tiles, block_spans, BLOCK_TILES),
            output_scales=_take(self.output_scales, block_spans, BLOCK),
            kept=_as_ranges(new_blocks * BLOCK + kept % BLOCK),
        )

    def rows(self, start: int, stop: int) -> "Trellis":
        """Those inputs, which must be whole blocks."""
        assert start % BLOCK == stop % BLOCK == 0
        tiles = self.tiles[:, start // TILE : stop // TILE]
        return replace(self, tiles=tiles, input_scales=self.input_scales[start:stop], inputs=stop - start)

    def halfwords(self) -> Tensor:
        """The tiles with each ring in order, from the top bit of its first int16. The file has them in int32."""
        return torch.unflatten(self.tiles, 2, (-1, 2)).flip(3).flatten(2)

    def values(self) -> Tensor:
        """[stored inputs, stored outputs] float16: the weights in the rotated basis."""
        device = self.tiles.device
        ring = self.halfwords().int() & 0xFFFF
        with_previous = ring.roll(1, 2) << 16 | ring
        ends = torch.arange(1, TILE * TILE + 1, device=device, dtype=torch.int32) * ring.shape[2] // TILE
        states = with_previous.index_select(2, (ends - 1) // 16) >> (-ends % 16) & 0xFFFF
        values = codebook_values(self.codebook, device)[states]
        # A ring is in the order in which tensor cores take a tile: weight 32g + 8t + 4u + 2r + e is that of input
        # 8r + 2t + e and output 8u + g.
        output_tiles, input_tiles, _ = ring.shape
        values = values.view(output_tiles, input_tiles, 8, 4, 2, 2, 2).permute(1, 5, 3, 6, 0, 4, 2)
        return values.reshape(input_tiles * TILE, output_tiles * TILE)

    def dequantize(self) -> Tensor:
        """[inputs, outputs] float32."""
        hadamard = _hadamard_matrix(self.tiles.device)
        weights = hadamard @ self.values().float().unflatten(0, (-1, BLOCK))
        weights = weights.flatten(0, 1) * self.input_scales[:, None]
        weights = weights.unflatten(1, (-1, BLOCK)) @ hadamard
        weights = weights.flatten(1) * self.output_scales
        return _take(weights[: self.inputs].T, self.kept, 1).T


def _as_ranges(indices: np.ndarray) -> tuple[range, ...]:
    stretches = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple(range(int(stretch[0]), int(stretch[-1]) + 1) for stretch in stretches)


def _take(tensor: Tensor, spans: tuple[range, ...], unit: int) -> Tensor:
    """Those spans of `unit` rows each. A single one is a view."""
    pieces = [tensor[span.start * unit : span.stop * unit] for span in spans]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


@cache  # a CUDA graph cannot capture the copy to the device
def codebook_values(codebook: Codebook, device: torch.device) -> Tensor:
    """The value of each of the 65,536 states, in float16."""
    states = np.arange(1 << 16, dtype=np.uint32)
    hashes = states * np.uint32(MULTIPLIERS[codebook]) + np.uint32(ADDENDS[codebook])
    if codebook == Codebook.MUL1:
        factor, offset = np.array([MUL1_FACTOR, MUL1_OFFSET], np.uint16).view(np.float16).astype(np.float64)
        values = (1024 + hashes.view(np.uint8).reshape(-1, 4).sum(1)) * factor + offset
    else:
        halves = hashes.view(np.uint16) & HALF_MASK ^ HALF_FLIPS
        values = halves.view(np.float16).reshape(-1, 2).sum(1, dtype=np.float64)
    return torch.from_numpy(values.astype(np.float16)).to(device)


@cache
def _hadamard_matrix(device: torch.device) -> Tensor:
    """Sylvester's, scaled to be its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < BLOCK:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return torch.from_numpy(matrix * BLOCK**-0.5).to(device)
