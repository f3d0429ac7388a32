"""A batch-invariant matmul of unquantized weights, in place of cuBLAS, whose order of summation follows the batch."""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.matmul.base import Matmul, MatmulTarget
from batching.ops.reference.lora import size_unit
from batching.ops.triton.grouped_matmul import Tile
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.split_k import Splitter, add_partials, arrives_last, own_parts

# By the most tokens that each suits. The largest is never split, as it has no registers to spare for that.
_TILES = Tile(16, 64, 4), Tile(64, 64, 4), Tile(128, 128, 3, programs=0)
_STEP_BYTES = 128  # of each row, in one turn of the loop
_LEAST_PART_STEPS = 4


@jit
def matmul_dense_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    token_count: int,
    input_units: int,
    output_count: int,
    parts: int,
    UNIT: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    input_count = input_units * UNIT
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    outputs = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)
    # Rows past the end repeat the last one.
    x = x + tl.minimum(tokens, token_count - 1)[:, None] * input_count
    weight = weight + tl.minimum(outputs, output_count - 1)[:, None] * input_count
    steps = tl.cdiv(input_count, STEP)

    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    first_part, end_part = own_parts(parts)
    for part in range(first_part, end_part):
        part_sum = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        for step in range(part * steps // parts, (part + 1) * steps // parts):
            inputs = step * STEP + tl.arange(0, STEP)[None, :]
            activations = tl.load(x + inputs, inputs < input_count, 0.0)
            part_sum = tl.dot(tl.load(weight + inputs, inputs < input_count, 0.0), tl.trans(activations), part_sum)
        total += part_sum

    live = (outputs < output_count)[:, None] & (tokens < token_count)[None, :]
    at = tokens[None, :] * output_count + outputs[:, None]
    if partials is not None and tl.num_programs(2) > 1:
        if not arrives_last(total, partials + at, token_count * output_count, live, arrivals):
            return
        total = add_partials(partials + at, token_count * output_count, live)
    tl.store(out + at, total, live)


def invariant_matmul(weight: Tensor, target: MatmulTarget) -> Matmul:
    """`weight` is [outputs, inputs], contiguous, and already on the device in the target's dtype."""
    outputs, inputs = weight.shape
    splitter = Splitter(target)
    unit = size_unit(inputs)
    step = _STEP_BYTES // weight.element_size()

    def multiply(x: Tensor) -> Tensor:
        tokens = len(x)
        tile = next((tile for tile in _TILES if tokens <= tile.tokens), _TILES[-1])
        token_tiles = triton.cdiv(tokens, tile.tokens)
        split = splitter.split(tile, token_tiles, outputs, inputs // (step * _LEAST_PART_STEPS))
        out = x.new_empty(tokens, outputs)
        launch(
            matmul_dense_kernel,
            (token_tiles, triton.cdiv(outputs, tile.outputs), split.programs),
            x.contiguous(),
            weight,
            out,
            split.new_partials(out) if tile.programs else None,
            splitter.arrivals,
            tokens,
            inputs // unit,
            outputs,
            split.parts,
            UNIT=unit,
            STEP=step,
            TOKENS=tile.tokens,
            OUTPUTS=tile.outputs,
            num_warps=tile.outputs // 16,
            num_stages=tile.stages,
        )
        return out

    return multiply
