"""Repacks EXL3 matrices for their Triton matmul: one array of words, and two tables that say what lies where.

A matrix is its input scales, its output scales, and then its units. As in planes.py, a *unit* is 16 outputs and
belongs to one warp, and a *step* is 128 inputs. In each step, lane 4g + t has strand g (see trellis.py) of tile t in
the low halves of its words, and of tile t + 4 in the high halves.

Everything has its stored size, and is a whole number of *lines* of 64 words.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.expert_records import LINE_BYTES, LINE_WORDS, RecordWriter
from batching.ops.matmul.trellis import Projection, segment_table, strands
from batching.ops.trellis import BLOCK_TILES, Trellis

_LOAD_WORDS = 4  # of one lane


class Kind(NamedTuple):
    """A Kind holds the constants that the kernel's branch for a matrix is compiled with."""

    step_words: int  # of one lane: twice the bits of a weight
    codebook: int


class RepackedTrellises(NamedTuple):
    """These are the weights of one fused matmul, as the kernels read them."""

    words: Tensor
    # [experts, projections, 4] int32: the first line, the index in `kinds`, the count of stored outputs, and in fp32
    # the largest input scale, by which rotated inputs are divided to stay in fp16's range.
    matrices: Tensor
    segments: Tensor  # [experts, segments, 4] int32: a `Segment`, and its projection
    kinds: tuple[Kind, ...]


def repack(projections: Sequence[Projection], allocate: Callable[[int], Tensor]) -> RepackedTrellises:
    """Each expert's matrices lie side by side. `allocate` gives words."""
    trellises = [trellis for expert in zip(*projections, strict=True) for trellis in expert]
    kinds = tuple(sorted(set(map(_kind_of, trellises))))
    sizes = list(map(_word_count, trellises))
    *first_words, total_words = accumulate(sizes, initial=0)
    words = allocate(total_words)
    rows = []
    for trellis, first_word, destination in zip(trellises, first_words, words.split(sizes), strict=True):
        _write(trellis, destination)
        rows.append((first_word // LINE_WORDS, kinds.index(_kind_of(trellis)), len(trellis.output_scales)))

    largest_scales = torch.stack([trellis.input_scales for trellis in trellises]).float().abs().amax(1, keepdim=True)
    gains = largest_scales.clamp(min=2.0**-24).view(torch.int32).cpu()
    matrices = torch.cat([torch.tensor(rows, dtype=torch.int32, device="cpu"), gains], dim=1)

    segments = []
    first_output = 0
    for index, projection in enumerate(projections):
        segments.append(F.pad(segment_table(projection, first_output), (0, 1), value=index))
        first_output += projection[0].outputs
    return RepackedTrellises(words, matrices.view(-1, len(projections), 4), torch.cat(segments, dim=1), kinds)


def add_to_records(records: RecordWriter, repacked: RepackedTrellises) -> Tensor:
    """Returns the table of matrices whose lines count from the beginning of an expert's record."""
    first_lines = repacked.matrices[:, 0, 0]
    by_expert = repacked.words.view(-1, LINE_WORDS).tensor_split(first_lines[1:].tolist())
    offsets = records.add_section([[lines] for lines in by_expert])
    matrices = repacked.matrices.clone()
    matrices[:, :, 0] += offsets[0][0] // LINE_BYTES - first_lines[:, None]
    return matrices


def _word_count(trellis: Trellis) -> int:
    return (trellis.input_scales.nbytes + trellis.output_scales.nbytes + trellis.tiles.nbytes) // 4


def _kind_of(trellis: Trellis) -> Kind:
    return Kind(int(2 * trellis.bits), int(trellis.codebook))


def _write(trellis: Trellis, destination: Tensor) -> None:
    scales = torch.cat([trellis.input_scales, trellis.output_scales]).view(torch.int32)
    destination[: len(scales)] = scales

    by_strand = strands(trellis)
    units, input_tiles, _, step_words = by_strand.shape
    steps = input_tiles // BLOCK_TILES
    # [unit, step, half, t, g, word] to [unit, step, g, t, word, half]
    by_lane = by_strand.reshape(units, steps, 2, 4, 8, step_words).permute(0, 1, 4, 3, 5, 2)
    unit_steps = destination[len(scales) :].view(torch.int16).view(units, steps, -1)
    # A lane takes its words in a few loads, and a warp's lanes lie side by side in each.
    first = 0
    for width in _load_widths(step_words):
        load = unit_steps[:, :, 64 * first : 64 * (first + width)].unflatten(2, (8, 4, width, 2))
        load.copy_(by_lane[:, :, :, :, first : first + width])
        first += width


def _load_widths(step_words: int) -> list[int]:
    return [_LOAD_WORDS] * (step_words // _LOAD_WORDS) + [width for width in (2, 1) if step_words & width]
