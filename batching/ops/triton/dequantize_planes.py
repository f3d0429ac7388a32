"""Dequantizes one step of a unit of bit planes (see planes.py) to fp16 or bf16, in registers."""

import triton
import triton.language as tl

from batching.ops.triton.jit import jit
from batching.ops.triton.packed_words import (
    BOTH,
    MINUS_ZEROS,
    add,
    and_or,
    as_operands,
    deal,
    fma,
    interleave,
    load_words,
    pair_of,
    pick_bytes,
    to_bf16,
    twice,
)


@jit
def _spread(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A word for each BITS of a half word, with those bits lowest."""
    if BITS <= 8:
        words = interleave(words, words >> 8)
    if BITS <= 4:
        words = interleave(words, words >> 4)
    return words


@jit
def _load_plane(units: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Two of [lanes, 8], a word for each 32 inputs and output: with its first two pairs, and with its last two."""
    CHUNK: tl.constexpr = min(4, 2 * WIDTH)
    lanes = units + tl.arange(0, units.shape[0]) % 32 * CHUNK
    words = load_words(lanes[:, None] + tl.arange(0, 2 * WIDTH // CHUNK) * 128, CHUNK)
    words = _spread(words, 4 * WIDTH)
    return deal(words) if WIDTH == 8 else (words, words)


@jit
def _for_pair(levels: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """The level of each word of a plane, in both halves."""
    chosen = deal(levels)[PAIR // 2] if levels.shape[1] == 8 else levels
    return interleave(twice(chosen, 0), twice(chosen, 1))


@jit
def _load_levels(
    levels: tl.tensor, step: tl.tensor, steps: tl.tensor, group_shift: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Scales, and negative zero points or minimums (or else the scales again), in fp16."""
    COUNT: tl.constexpr = 1 + KIND.zeros + KIND.minimums
    WORDS: tl.constexpr = KIND.groups * COUNT * KIND.level_bits // 16
    levels, g = levels[:, None], tl.arange(0, levels.shape[0])[:, None] % 32 // 4
    if KIND.level_bits == 16:
        groups = (step * KIND.groups + tl.arange(0, KIND.groups)) >> group_shift
        both = load_words(levels + (groups * 8 + g) * COUNT, COUNT)
    else:
        small = _spread(load_words(levels + (step * 8 + g) * WORDS, WORDS), KIND.level_bits)
        small = and_or(small, BOTH * ((1 << KIND.level_bits) - 1), pair_of(1024, False))
        small = add(small, pair_of(-1024 - (128 if KIND.level_bits == 8 else 0), False), False)
        of_block = load_words(levels + steps * 8 * WORDS + (step // 2 * 8 + g) * COUNT, COUNT)
        of_block = tl.broadcast_to(of_block[:, None, :], (small.shape[0], KIND.groups, COUNT))
        both = fma(small, tl.reshape(of_block, small.shape), MINUS_ZEROS, False)
    scales, seconds = deal(both) if COUNT == 2 else (both, both)
    return scales, seconds


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _word_of(table: int, index: int) -> int:
    return (((table >> 32 * index) + (1 << 31)) & 0xFFFFFFFF) - (1 << 31)


@jit
def _look_up(nibbles: tl.tensor, zero: tl.tensor, TABLE: tl.constexpr, UPPER: tl.constexpr) -> tl.tensor:
    """The table's bytes for the four nibbles in one half of a word.

    The compiler does not know `zero`, so it keeps the table in registers and does not set them anew for each use.
    """
    if TABLE >> 32 == TABLE % (1 << 96):  # its four words are equal
        found = zero + _word_of(TABLE, 0)
    else:
        within = (nibbles & 0x77777777) >> 16 * UPPER
        below = pick_bytes(zero + _word_of(TABLE, 0), zero + _word_of(TABLE, 1), within)
        above = pick_bytes(zero + _word_of(TABLE, 2), zero + _word_of(TABLE, 3), within)
        found = pick_bytes(below, above, and_or(nibbles >> 1, 0x44444444, 0x32103210) >> 16 * UPPER)
    return found


@jit
def _pair(given: tl.tuple, KIND: tl.constexpr, BF16: tl.constexpr, PAIR: tl.constexpr) -> tl.tensor:
    """One of the four pairs of weights that a lane has for each 32 inputs and output."""
    low, high, scales, seconds, zero = given
    words = low[PAIR // 2]
    if KIND.fp8:
        words <<= 8 - PAIR % 2 * 8
        values = and_or(words >> 1, BOTH * 0x3F80, words & MINUS_ZEROS)
    elif KIND.high_bytes:
        lows = _look_up(words, zero, KIND.low_bytes, PAIR // 2)
        highs = _look_up(words, zero, KIND.high_bytes, PAIR // 2)
        values = pick_bytes(lows, highs, 0x7362 if PAIR % 2 else 0x5140)
        if KIND.offset:
            values = add(values, pair_of(-KIND.offset, BF16), BF16)
    else:
        # A field stays where it lies in its byte, if the mantissa reaches so far. The exponent makes that place the
        # units, so the half reads BASE + field.
        WIDTH: tl.constexpr = KIND.low + KIND.high
        MANTISSA: tl.constexpr = 7 if BF16 else 10
        PLACE: tl.constexpr = PAIR * KIND.low % 8 if PAIR * KIND.low % 8 + WIDTH <= MANTISSA else 0
        BASE: tl.constexpr = 1 << MANTISSA - PLACE
        words >>= PAIR * KIND.low % 16 - PLACE
        values = and_or(words, BOTH * ((1 << KIND.low) - 1) << PLACE, pair_of(BASE, BF16))
        if KIND.high:
            UP: tl.constexpr = PLACE + KIND.low - PAIR * KIND.high
            words = high[0] << UP if UP >= 0 else high[0] >> -UP
            values = and_or(words, BOTH * ((1 << KIND.high) - 1) << (PLACE + KIND.low), values)
        if KIND.zeros:
            values = add(values, _for_pair(add(seconds, pair_of(-BASE, BF16), BF16), PAIR), BF16)
        else:
            MIDDLE: tl.constexpr = 0 if KIND.minimums and not BF16 else 1 << WIDTH - 1
            values = add(values, pair_of(-BASE - MIDDLE, BF16), BF16)
    values = fma(values, _for_pair(scales, PAIR), _for_pair(seconds, PAIR) if KIND.minimums else MINUS_ZEROS, BF16)
    return to_bf16(values) if KIND.bf16 and not BF16 else values


@jit
def unpack_step(
    units: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    group_shift: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """The step's two halves, each [outputs, 64]. `units` has each lane's pointer to its unit."""
    WORDS: tl.constexpr = 64 * (KIND.low + KIND.high)
    # Eight bits do not fit bf16's mantissa, so those weights are made in fp16 and converted.
    BF16: tl.constexpr = KIND.bf16 and KIND.low < 8
    low = _load_plane(units + step * WORDS, KIND.low)
    high = _load_plane(units + step * WORDS + 64 * KIND.low, KIND.high) if KIND.high else ()
    scales, seconds = _load_levels(units + steps * WORDS, step, steps, group_shift, KIND)
    if BF16:
        if KIND.minimums and not KIND.high_bytes:
            # Fields then count from their middle. A scale and a minimum that cancel would magnify bf16's rounding.
            seconds = fma(scales, pair_of(1 << KIND.low + KIND.high - 1, False), seconds, False)
        scales, seconds = to_bf16(scales), to_bf16(seconds)
    given = low, high, scales, seconds, group_shift >> 8
    pairs = (
        _pair(given, KIND, BF16, 0),
        _pair(given, KIND, BF16, 1),
        _pair(given, KIND, BF16, 2),
        _pair(given, KIND, BF16, 3),
    )
    return as_operands(pairs, KIND.bf16)
