"""Dequantizes one step of a unit of a grid type (see grids.py) to fp16 or bf16, in registers.

A record's fields are [lanes, 2] tensors, by output. What belongs to eight weights is [lanes, 8], by eight and output.
"""

import triton
import triton.language as tl

from batching.ops.triton.jit import jit
from batching.ops.triton.packed_words import (
    INTERPRETED,
    MINUS_ZEROS,
    as_float,
    as_operands,
    as_pair,
    deinterleave,
    fma,
    interleave,
    load_words,
    pick_bytes,
)

_SIGN_BITS = tl.constexpr(0x80808080 - (1 << 32))  # of a word's four bytes
_TOP_TWO_BITS = tl.constexpr(0xC000C000 - (1 << 32))
_SUBNORMAL_RATIO = tl.constexpr(2.0**109)  # of the least fp16 to the least bf16


@jit
def _load_record(start: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Its words. `start` has each lane's pointer to the step."""
    start, lanes = start[:, None], tl.arange(0, start.shape[0])[:, None] % 32
    words: tl.tuple = ()
    if BITS & 64:
        words = deinterleave(load_words(start + 4 * lanes, 4))
    if BITS & 32:
        words += (load_words(start + 2 * (BITS & 64) + 2 * lanes, 2),)
    if BITS % 32:
        tail = 0
        for power in tl.static_range(4, 0, -1):
            if BITS & (1 << power):
                tail |= _load_narrow(start, lanes, BITS >> power + 1 << power + 1, 1 << power)
        words += (tail,)
    return words


@jit
def _load_narrow(start: tl.tensor, lanes: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The plane that has WIDTH bits of each record from bit FIRST, in their place. Several lanes read one word."""
    word = load_words(start + 2 * FIRST + lanes * WIDTH // 16, 1) >> lanes * 2 * WIDTH % 32
    return (interleave(word, word >> WIDTH) & (1 << WIDTH) - 1) << FIRST % 32


@jit
def _field(record: tl.tuple, FIRST: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    field = record[FIRST // 32].to(tl.uint32) >> FIRST % 32
    if FIRST % 32 + BITS > 32:
        field |= record[FIRST // 32 + 1].to(tl.uint32) << 32 - FIRST % 32
    return field & (1 << BITS) - 1


@jit
def _by_eight(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    joined = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(tl.permute(joined, (0, 2, 3, 1)), (first.shape[0], 8))


@jit
def _fields(record: tl.tuple, FIRST: tl.constexpr, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Of a record's COUNT fields, the one that each eight weights begin with. The compiler merges equal work."""
    return _by_eight(
        _field(record, FIRST, BITS),
        _field(record, FIRST + COUNT // 4 * BITS, BITS),
        _field(record, FIRST + COUNT // 2 * BITS, BITS),
        _field(record, FIRST + 3 * COUNT // 4 * BITS, BITS),
    )


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _lookup_ptx(words: int) -> str:
    """Its operands are the words, an index, a stride and the grid's address.

    Triton would stage a load of its own in shared memory, and give it to other lanes. Written with a carry, and with a
    stride that the compiler does not know, the address takes one instruction and not two.
    """
    index = f"${words}"
    stride = f"${words + 1}"
    start = f"${words + 2}"
    return (
        f"{{.reg .b64 at; .reg .b32 l, h; mov.b64 {{l, h}}, {start}; mad.lo.cc.u32 l, {index}, {stride}, l;"
        f" madc.hi.u32 h, {index}, {stride}, h; mov.b64 at, {{l, h}};"
        + (" ld.global.nc.b32 $0, [at];}" if words == 1 else " ld.global.nc.v2.b32 {$0, $1}, [at];}")
    )


@jit
def _look_up(grid: tl.tuple, indices: tl.tensor) -> tl.tensor:
    start, zero = grid
    if INTERPRETED:
        word = tl.load(start + indices)
    else:
        operands = [indices, zero + 4, start.to(tl.int64)]
        word = tl.inline_asm_elementwise(_lookup_ptx(1), "=r,r,r,l", operands, tl.int32, True, 1)
    return word


@jit
def _look_up_two(grid: tl.tuple, indices: tl.tensor) -> tl.tuple:
    start, zero = grid
    if INTERPRETED:
        words = tl.load(start + 2 * indices), tl.load(start + 2 * indices + 1)
    else:
        operands = [indices, zero + 8, start.to(tl.int64)]
        words = tl.inline_asm_elementwise(_lookup_ptx(2), "=r,=r,r,r,l", operands, (tl.int32, tl.int32), True, 1)
    return words


@jit
def _signed_pairs(record: tl.tuple, grid: tl.tuple, scales: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """IQ2 and IQ3. A magnitude's byte under a byte that has only the sign is a subnormal number, in either type."""
    FIRST: tl.constexpr = KIND.sign_bits + KIND.scales * KIND.scale_bits
    indices = _fields(record, FIRST, KIND.index_bits, KIND.indices)
    if KIND.indices == 4:
        first, second = _look_up_two(grid, indices)
    else:
        first = _look_up(grid, indices)
        second = _look_up(grid, _fields(record, FIRST + KIND.index_bits, KIND.index_bits, KIND.indices))
    signs = record[0]
    if KIND.sign_bits == 28:
        signs = signs & 0x0FFFFFFF ^ signs << 4
    signs = _by_eight(signs << 3, signs << 2, signs << 1, signs)
    first_signs = signs << 4 & _SIGN_BITS
    second_signs = signs & _SIGN_BITS
    scales = as_pair(scales, scales, KIND.bf16)
    return (
        fma(pick_bytes(first, first_signs, 0x5140), scales, MINUS_ZEROS, KIND.bf16),
        fma(pick_bytes(first, first_signs, 0x7362), scales, MINUS_ZEROS, KIND.bf16),
        fma(pick_bytes(second, second_signs, 0x5140), scales, MINUS_ZEROS, KIND.bf16),
        fma(pick_bytes(second, second_signs, 0x7362), scales, MINUS_ZEROS, KIND.bf16),
    )


@jit
def _shifted_pairs(record: tl.tuple, grid: tl.tuple, scales: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """IQ1. Two bits at the top of a half are -2, 0 or 2 in either type, so the shift by an eighth is a quarter."""
    FIRST: tl.constexpr = KIND.scales * KIND.scale_bits
    entries = _look_up(grid, _fields(record, FIRST + KIND.shifts, KIND.index_bits, KIND.indices))
    shifts = as_pair(scales * 0.25, scales * 0.25, KIND.bf16)
    shifts = tl.where(_fields(record, FIRST, 1, KIND.shifts) == 0, shifts, shifts ^ MINUS_ZEROS)
    scales = as_pair(scales, scales, KIND.bf16)
    return (
        fma(entries & _TOP_TWO_BITS, scales, shifts, KIND.bf16),
        fma(entries << 2 & _TOP_TWO_BITS, scales, shifts, KIND.bf16),
        fma(entries << 4 & _TOP_TWO_BITS, scales, shifts, KIND.bf16),
        fma(entries << 6 & _TOP_TWO_BITS, scales, shifts, KIND.bf16),
    )


@jit
def dequantize_step(
    units: tl.tensor, step: tl.tensor, steps: tl.tensor, grids: tl.tensor, zero: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """The step's two halves, each [outputs, 64], with their inputs in the order that `load_inputs` gives.

    `zero` is 0, which the compiler must not know.
    """
    WORDS: tl.constexpr = 2 * KIND.record_bits
    record = _load_record(units + step * WORDS, KIND.record_bits)
    g = tl.arange(0, units.shape[0])[:, None] % 32 // 4
    block_scales = load_words(units[:, None] + steps * WORDS + step // 2 * 8 + g, 1)
    block_scales = as_float(interleave(block_scales, block_scales >> 16), False)
    if KIND.bf16 and KIND.sign_bits:
        block_scales *= _SUBNORMAL_RATIO
    group_scales = 2 * _fields(record, KIND.sign_bits, KIND.scale_bits, KIND.scales) + 1
    scales = group_scales.to(tl.float32) * _by_eight(block_scales, block_scales, block_scales, block_scales)
    grid = grids + KIND.first_word, zero
    pairs = _signed_pairs(record, grid, scales, KIND) if KIND.sign_bits else _shifted_pairs(record, grid, scales, KIND)
    return as_operands(pairs, KIND.bf16)


@jit
def load_inputs(x: tl.tensor, live_tokens: tl.tensor, step: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """[64, tokens]. A lane's weights are adjacent in the file, so their inputs move to where tensor cores put them."""
    TOKENS: tl.constexpr = x.shape[0]
    eights = tl.arange(0, 2)[:, None, None]
    columns = tl.arange(0, 32)[None, None, :]
    inputs = step * 128 + HALF * 16 + eights * 8 + columns // 8 * 32 + columns % 8
    given = tl.load(x[None, :, None] + inputs, live_tokens[None, :, None], 0.0)
    # [eight, token, t, pair, input in pair]
    given = tl.permute(tl.reshape(given, (2, TOKENS, 4, 4, 2)), (0, 3, 2, 4, 1))
    return tl.reshape(given, (64, TOKENS))
