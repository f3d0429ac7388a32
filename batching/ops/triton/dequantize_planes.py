"""Dequantizes one step of a unit of bit planes (see planes.py) to fp16 or bf16, in registers."""

import triton
import triton.language as tl

from batching.ops.triton.jit import jit
from batching.ops.triton.packed_words import (
    BOTH_HALVES,
    MINUS_ZEROS,
    add,
    and_or,
    as_operands,
    broadcast_half,
    deinterleave,
    fma,
    interleave,
    load_words,
    pair_of,
    pick_bytes,
    to_bf16,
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
    return deinterleave(words) if WIDTH == 8 else (words, words)


@jit
def _for_pair(qparams: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """The qparam of each word of a plane, in both halves."""
    chosen = deinterleave(qparams)[PAIR // 2] if qparams.shape[1] == 8 else qparams
    return interleave(broadcast_half(chosen, 0), broadcast_half(chosen, 1))


@jit
def _load_qparams(
    qparams: tl.tensor, step: tl.tensor, steps: tl.tensor, group_shift: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Scales, and addends: negative zero points or minimums (or else the scales again), in fp16."""
    COUNT: tl.constexpr = 1 + KIND.zeros + KIND.minimums
    WORDS: tl.constexpr = KIND.groups * COUNT * KIND.qparam_bits // 16
    qparams, g = qparams[:, None], tl.arange(0, qparams.shape[0])[:, None] % 32 // 4
    if KIND.qparam_bits == 16:
        groups = (step * KIND.groups + tl.arange(0, KIND.groups)) >> group_shift
        both = load_words(qparams + (groups * 8 + g) * COUNT, COUNT)
    elif KIND.fp8_scales:
        # Unsigned E4M3 is the top of an fp16 that is 256 times smaller, for which the global scale makes up.
        both = _spread(load_words(qparams + (step * 8 + g) * WORDS, WORDS), 8) << 7 & BOTH_HALVES * 0x3F80
    else:
        integers = _spread(load_words(qparams + (step * 8 + g) * WORDS, WORDS), KIND.qparam_bits)
        integers = and_or(integers, BOTH_HALVES * ((1 << KIND.qparam_bits) - 1), pair_of(1024, False))
        integers = add(integers, pair_of(-1024 - (128 if KIND.qparam_bits == 8 else 0), False), False)
        per_block = load_words(qparams + steps * 8 * WORDS + (step // 2 * 8 + g) * COUNT, COUNT)
        per_block = tl.broadcast_to(per_block[:, None, :], (integers.shape[0], KIND.groups, COUNT))
        both = fma(integers, tl.reshape(per_block, integers.shape), MINUS_ZEROS, False)
    scales, addends = deinterleave(both) if COUNT == 2 else (both, both)
    return scales, addends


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
def _pair(loaded: tl.tuple, KIND: tl.constexpr, BF16: tl.constexpr, PAIR: tl.constexpr) -> tl.tensor:
    """One of the four pairs of weights that a lane has for each 32 inputs and output."""
    low, high, scales, addends, zero = loaded
    words = low[PAIR // 2]
    if KIND.fp8:
        words <<= 8 - PAIR % 2 * 8
        values = and_or(words >> 1, BOTH_HALVES * 0x3F80, words & MINUS_ZEROS)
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
        values = and_or(words, BOTH_HALVES * ((1 << KIND.low) - 1) << PLACE, pair_of(BASE, BF16))
        if KIND.high:
            UP: tl.constexpr = PLACE + KIND.low - PAIR * KIND.high
            words = high[0] << UP if UP >= 0 else high[0] >> -UP
            values = and_or(words, BOTH_HALVES * ((1 << KIND.high) - 1) << (PLACE + KIND.low), values)
        if KIND.zeros:
            values = add(values, _for_pair(add(addends, pair_of(-BASE, BF16), BF16), PAIR), BF16)
        else:
            MIDDLE: tl.constexpr = 0 if KIND.minimums and not BF16 else 1 << WIDTH - 1
            values = add(values, pair_of(-BASE - MIDDLE, BF16), BF16)
    values = fma(values, _for_pair(scales, PAIR), _for_pair(addends, PAIR) if KIND.minimums else MINUS_ZEROS, BF16)
    return to_bf16(values) if KIND.bf16 and not BF16 else values


@jit
def dequantize_step(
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
    scales, addends = _load_qparams(units + steps * WORDS, step, steps, group_shift, KIND)
    if BF16:
        if KIND.minimums and not KIND.high_bytes:
            # Fields then count from their middle. A scale and a minimum that cancel would magnify bf16's rounding.
            addends = fma(scales, pair_of(1 << KIND.low + KIND.high - 1, False), addends, False)
        scales = to_bf16(scales)
        addends = to_bf16(addends)
    loaded = low, high, scales, addends, group_shift >> 8
    pairs = (
        _pair(loaded, KIND, BF16, 0),
        _pair(loaded, KIND, BF16, 1),
        _pair(loaded, KIND, BF16, 2),
        _pair(loaded, KIND, BF16, 3),
    )
    return as_operands(pairs, KIND.bf16)
