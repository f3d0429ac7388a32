"""LoRA in Triton: a shrink and an expand launch for a layer, whatever its projections and adapters.

Tokens are not sorted by adapter: a tile masks the slots that are not its tokens'. See ops/reference/lora.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference.lora import LoRAMapping, LoRAWeights, size_unit
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

# The sizes of a tile.
_TOKENS = 16
_INPUTS = 256
_OUTPUTS = 128

MOST_INPUT_SPLITS = 8  # of the inputs, or a decode step would keep only a few multiprocessors busy
_SLOTS_AT_ONCE = 4
PROGRAMS = 256  # beyond about this many, each takes several tiles of outputs


@jit
def shrink_kernel(
    x: tl.tensor,
    down: tl.tensor,
    token_owners: tl.tensor,
    slots: tl.tensor,
    slot_owners: tl.tensor,
    hidden: tl.tensor,  # [tokens, projections, splits, listed, ranks]; only a token's own slots are written
    count: int,
    projections: int,
    input_units: int,
    UNIT: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    ranks = tl.arange(0, RANKS)[None, :]
    place = tl.program_id(1)
    splits = tl.num_programs(2) // projections
    projection = tl.program_id(2) // splits
    split = tl.program_id(2) % splits
    inputs = input_units * UNIT
    slot = tl.load(slots + place)
    own = tl.load(token_owners + tokens, tokens < count, 0) == tl.load(slot_owners + place)
    x += tokens.to(tl.int64) * inputs
    down += ((slot * projections + projection) * RANKS + ranks) * inputs
    if tl.max(own.to(tl.int32)) > 0:
        total = tl.zeros((TOKENS, RANKS), tl.float32)
        for step in range(split, tl.cdiv(inputs, INPUTS), splits):
            columns = step * INPUTS + tl.arange(0, INPUTS)
            activations = tl.load(x + columns[None, :], own & (columns < inputs)[None, :], 0.0)
            total = tl.dot(activations, tl.load(down + columns[:, None], (columns < inputs)[:, None], 0.0), total)
        at = (tokens * tl.num_programs(2) + tl.program_id(2)) * tl.num_programs(1) + place
        tl.store(hidden + at * RANKS + ranks, total, own)


@jit
def expand_kernel(
    hidden: tl.tensor,
    up: tl.tensor,
    token_owners: tl.tensor,
    slots: tl.tensor,
    slot_owners: tl.tensor,
    out: tl.tensor,
    count: int,
    listed: int,
    splits: int,
    first_units: int,
    second_units: int,
    third_units: int,
    UNIT: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    projection = tl.program_id(2)
    begin = (tl.where(projection > 0, first_units, 0) + tl.where(projection > 1, second_units, 0)) * UNIT
    end = (first_units + tl.where(projection > 0, second_units, 0) + tl.where(projection > 1, third_units, 0)) * UNIT
    outputs = (first_units + second_units + third_units) * UNIT
    owners = tl.load(token_owners + tokens, tokens < count, 0)
    out += tokens.to(tl.int64) * outputs
    hidden += (tokens * tl.num_programs(2) + projection) * splits * listed * RANKS
    for first in range(0, listed, SLOTS):
        ranks = first * RANKS + tl.arange(0, SLOTS * RANKS)
        places = ranks // RANKS
        rows = (tl.load(slots + places, places < listed, 0) * RANKS + ranks % RANKS)[:, None] * outputs
        rank_owners = tl.load(slot_owners + places, places < listed, -1)[None, :]
        used = tl.max((owners == rank_owners).to(tl.int32), 0)[:, None] > 0
        shrunk = tl.zeros((TOKENS, SLOTS * RANKS), tl.float32)
        for split in tl.static_range(MOST_SPLITS):
            written = tl.where(split < splits, owners, 0) == rank_owners
            shrunk += tl.load(hidden + split * listed * RANKS + ranks[None, :], written, 0.0)
        rounded = shrunk.to(up.dtype.element_ty)
        steps = tl.cdiv(end - begin, OUTPUTS) * tl.max(used.to(tl.int32))  # none, if no token here uses these slots
        for step in range(tl.program_id(1), steps, tl.num_programs(1)):
            columns = begin + step * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
            live = (owners > 0) & (columns < end)
            before = tl.load(out + columns, live, 0.0).to(tl.float32)
            weights = tl.load(up + rows + columns, used & (columns < end), 0.0)
            tl.store(out + columns, before + tl.dot(rounded, weights), live)
        tl.debug_barrier()  # the next slots add to what other threads have stored


def adapt(
    x: Tensor, out: Tensor, lora: LoRAWeights, mapping: LoRAMapping, *widths: int, batch_invariant: bool = False
) -> None:
    """Which slots are added at once depends on the step's other adapters, so `batch_invariant` adds them singly."""
    tokens, inputs = x.shape
    projections = len(widths)
    listed = len(mapping.slots)
    ranks = lora.up.shape[1]
    token_tiles = triton.cdiv(tokens, _TOKENS)
    unit = size_unit(inputs, *widths)
    splits = min(MOST_INPUT_SPLITS, triton.cdiv(inputs, _INPUTS))
    hidden = x.new_empty(tokens, projections, splits, listed, ranks, dtype=torch.float32)
    launch(
        shrink_kernel,
        (token_tiles, listed, projections * splits),
        x.contiguous(),
        lora.down,
        *mapping,
        hidden,
        tokens,
        projections,
        inputs // unit,
        UNIT=unit,
        TOKENS=_TOKENS,
        RANKS=ranks,
        INPUTS=_INPUTS,
    )

    output_tiles = triton.cdiv(max(widths), _OUTPUTS)
    output_programs = min(output_tiles, max(4, PROGRAMS // token_tiles // projections))
    three_widths = (*widths, 0, 0)[:3]
    width_units = [width // unit for width in three_widths]
    launch(
        expand_kernel,
        (token_tiles, output_programs, projections),
        hidden,
        lora.up,
        *mapping,
        out,
        tokens,
        listed,
        splits,
        *width_units,
        UNIT=unit,
        TOKENS=_TOKENS,
        RANKS=ranks,
        SLOTS=1 if batch_invariant else _SLOTS_AT_ONCE,
        OUTPUTS=_OUTPUTS,
        MOST_SPLITS=MOST_INPUT_SPLITS,
    )
