"""The weight layout of our own product: bit planes, in the order in which tensor cores take them from registers.

A *block* is 128 outputs of one matrix, and a *step* is 128 inputs of one run. Within a step, each *unit* of 16 outputs
belongs to one warp, whose lane 4g + t holds 32 inputs of outputs g and g + 8. A run is its steps, then its groups:
for each unit and g one word of two fp16 scales, then the zero points likewise if it has any.

A width is split into a low and a high plane, each of 1, 2, 4 or 8 bits, so that no field crosses a word. Two adjacent
inputs sit at the same place in a word's two halves, where one mask turns both into fp16.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.quantized import Quantized, Run, unpack

BLOCK = STEP = 128
MAX_RUNS = 3
TABLE_WIDTH = 16
LOW_PLANE_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}


def kind(run: Run) -> int:
    """What a run's branch of the kernel is compiled for."""
    return 2 * run.bits + (run.zeros is not None)


def _group_shift(run: Run) -> int:
    """Scales are stored for groups of 32 << shift inputs; a larger group repeats its scale."""
    return next(shift for shift in (2, 1, 0) if run.group_size % (32 << shift) == 0)


def repack(parts: Sequence[Quantized], adjacent: int) -> tuple[Tensor, Tensor]:
    """All words, and a table with a row for each block.

    A row holds the first output, the count of outputs and the count of steps; then, for each run, its kind, group
    shift, count of inputs and first word. `adjacent` is how many neighbouring inputs the instruction wants in a lane.
    """
    pieces, table, first_word, first_output = [], [], 0, 0
    for part in parts:
        steps = sum(-(-run.rows // STEP) for run in part.runs)
        for columns in part.column_slices():
            runs = [_repack_run(run.columns(columns), adjacent) for run in part.runs]
            for start in range(columns.start, columns.stop, BLOCK):
                row = [first_output + start, min(BLOCK, columns.stop - start), steps]
                for run, words in zip(part.runs, runs, strict=True):
                    row += [kind(run), _group_shift(run), run.rows, first_word]
                    first_word += words.shape[1]
                table.append(row + [0] * (TABLE_WIDTH - len(row)))
            pieces.append(torch.cat(runs, dim=1).flatten())
        first_output += part.outputs
    return torch.cat(pieces), torch.tensor(table, dtype=torch.int32, device=pieces[0].device)


def _repack_run(run: Run, adjacent: int) -> Tensor:
    """[blocks, words]."""
    fields = unpack(run.words, run.bits)
    fields = F.pad(fields, (0, -fields.shape[1] % BLOCK, 0, -len(fields) % STEP))
    steps, blocks = len(fields) // STEP, fields.shape[1] // BLOCK
    # [step, stripe, t, input, block, unit, upper, g] to [block, step, unit, g, t, upper, stripe, input]
    fields = fields.view(steps, -1, 4, adjacent, blocks, 8, 2, 8).permute(4, 0, 5, 7, 2, 6, 1, 3)
    fields = fields.reshape(blocks, steps, 8, 32, 64)

    low = LOW_PLANE_BITS[run.bits]
    planes = [_plane(fields & ((1 << low) - 1), low)]
    if run.bits > low:
        planes.append(_plane(fields >> low, run.bits - low))
    # Four words a lane make one load, and a warp's loads lie side by side.
    words = torch.cat([chunk.flatten(3) for chunk in torch.cat(planes, dim=4).split(4, dim=4)], dim=3)

    starts = torch.arange(0, steps * STEP, 32 << _group_shift(run), device=fields.device)
    groups = starts.clamp(max=run.rows - 1) // run.group_size
    levels = torch.stack([values[groups].half() for values in (run.scales, run.zeros) if values is not None], dim=1)
    levels = F.pad(levels, (0, -levels.shape[2] % BLOCK)).view(len(groups), -1, blocks, 8, 2, 8)
    # [group, scale or zero, block, unit, upper, g] to [block, group, scale or zero, unit, g, upper]
    levels = levels.permute(2, 0, 1, 3, 5, 4).reshape(blocks, -1).view(torch.int32)
    return torch.cat((words.flatten(1), levels), dim=1)


def _plane(fields: Tensor, bits: int) -> Tensor:
    """A lane's 64 fields to its 2 * bits words."""
    places = torch.arange(0, 16, bits, dtype=torch.int32, device=fields.device)
    shifts = torch.stack((places, places + 16), dim=1).flatten()
    return (fields.view(*fields.shape[:-1], 2 * bits, -1).int() << shifts).sum(-1, dtype=torch.int32)
