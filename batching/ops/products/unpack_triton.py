"""Turns one step of a unit (see planes.py) into fp16 weights, without any of them leaving its lane's registers.

Tensors are [lanes, n] int32, and each word is a pair of fp16 values. Triton would split such pairs and join them
again, so four instructions are written in PTX, each beside the plain form that the interpreter runs.
"""

import triton
import triton.language as tl

from batching.ops.jit import jit

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_BOTH = tl.constexpr(0x10001)
_ONES = tl.constexpr(0x3C003C00)
_MINUS_ZEROS = tl.constexpr(0x80008000 - (1 << 32))


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _pair_of(value: int) -> int:
    """A whole number other than 0, as two fp16."""
    exponent = abs(value).bit_length() - 1
    return 0x10001 * ((exponent + 14 << 10) + (abs(value) << 10 >> exponent)) - (0x7FFF8000 if value < 0 else 0)


@jit
def _ptx(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        result = 0
        for shift in tl.static_range(0, 32, 16):
            x = tl.cast(a >> shift, tl.int16).to(tl.float16, bitcast=True)
            y = tl.cast(b >> shift, tl.int16).to(tl.float16, bitcast=True)
            z = tl.cast(c >> shift, tl.int16).to(tl.float16, bitcast=True)
            result |= (x.to(tl.float32) * y + z).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) << shift
    else:
        result = _ptx("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    return result


@jit
def _and_or(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return a & b | c if _INTERPRETED else _ptx("lop3.b32 $0, $1, $2, $3, 0xea;", a, b, c)


@jit
def _pick_bytes(a: tl.tensor, b: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `picks` names one of the eight bytes of `a` and `b`."""
    if _INTERPRETED:
        source, picked = a.to(tl.uint32).to(tl.int64) | b.to(tl.int64) << 32, 0
        for byte in tl.static_range(4):
            picked |= (source >> (picks >> 4 * byte & 15) * 8 & 255).to(tl.int32) << 8 * byte
    else:
        picked = _ptx("prmt.b32 $0, $1, $2, $3;", a, b, picks)
    return picked


@jit
def _twice(pairs: tl.tensor, UPPER: tl.constexpr) -> tl.tensor:
    """One half in both. Written so, it becomes an operand's modifier and not an instruction."""
    MOVE: tl.constexpr = "{.reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, " + ("{h, h};}" if UPPER else "{l, l};}")
    return (pairs >> 16 * UPPER & 0xFFFF) * _BOTH if _INTERPRETED else _ptx(MOVE, pairs, 0, 0)


@jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@jit
def _deal(words: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    return tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2)))


@jit
def _spread(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A word for each BITS of a half word, with those bits lowest."""
    if BITS <= 8:
        words = _interleave(words, words >> 8)
    if BITS <= 4:
        words = _interleave(words, words >> 4)
    return words


@jit
def _load_words(starts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[lanes, chunks] of pointers to [lanes, chunks * WIDTH] words. Triton deals a load's rows to the lanes in turn."""
    LANES: tl.constexpr = starts.shape[0]
    CHUNKS: tl.constexpr = starts.shape[1]
    rows = tl.reshape(tl.trans(starts), (CHUNKS * LANES, 1)) + tl.arange(0, WIDTH)
    words = tl.load(tl.multiple_of(rows, (4, 4 * WIDTH)))
    return tl.reshape(tl.permute(tl.reshape(words, (CHUNKS, LANES, WIDTH)), (1, 0, 2)), (LANES, CHUNKS * WIDTH))


@jit
def _load_plane(units: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Two of [lanes, 8], a word for each 32 inputs and output: with its first two pairs, and with its last two."""
    CHUNK: tl.constexpr = min(4, 2 * WIDTH)
    lanes = units + tl.arange(0, units.shape[0]) % 32 * CHUNK
    words = _load_words(lanes[:, None] + tl.arange(0, 2 * WIDTH // CHUNK) * 128, CHUNK)
    words = _spread(words, 4 * WIDTH)
    return _deal(words) if WIDTH == 8 else (words, words)


@jit
def _for_pair(levels: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """The level of each word of a plane, in both halves."""
    chosen = _deal(levels)[PAIR // 2] if levels.shape[1] == 8 else levels
    return _interleave(_twice(chosen, 0), _twice(chosen, 1))


@jit
def _load_levels(
    levels: tl.tensor, step: tl.tensor, steps: tl.tensor, group_shift: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Scales, and negative zero points or minimums (or else the scales again)."""
    COUNT: tl.constexpr = 1 + KIND.zeros + KIND.minimums
    WORDS: tl.constexpr = KIND.groups * COUNT * KIND.level_bits // 16
    levels, g = levels[:, None], tl.arange(0, levels.shape[0])[:, None] % 32 // 4
    if KIND.level_bits == 16:
        groups = (step * KIND.groups + tl.arange(0, KIND.groups)) >> group_shift
        both = _load_words(levels + (groups * 8 + g) * COUNT, COUNT)
    else:
        small = _spread(_load_words(levels + (step * 8 + g) * WORDS, WORDS), KIND.level_bits)
        small = _and_or(small, _BOTH * ((1 << KIND.level_bits) - 1), _pair_of(1024))
        small = _fma(small, _ONES, _pair_of(-1024 - (128 if KIND.level_bits == 8 else 0)))
        of_block = _load_words(levels + steps * 8 * WORDS + (step // 2 * 8 + g) * COUNT, COUNT)
        of_block = tl.broadcast_to(of_block[:, None, :], (small.shape[0], KIND.groups, COUNT))
        both = _fma(small, tl.reshape(of_block, small.shape), _MINUS_ZEROS)
    scales, seconds = _deal(both) if COUNT == 2 else (both, both)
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
        below = _pick_bytes(zero + _word_of(TABLE, 0), zero + _word_of(TABLE, 1), within)
        above = _pick_bytes(zero + _word_of(TABLE, 2), zero + _word_of(TABLE, 3), within)
        found = _pick_bytes(below, above, _and_or(nibbles >> 1, 0x44444444, 0x32103210) >> 16 * UPPER)
    return found


@jit
def _pair(given: tl.tuple, KIND: tl.constexpr, PAIR: tl.constexpr) -> tl.tensor:
    """One of the four pairs of weights that a lane has for each 32 inputs and output."""
    low, high, scales, seconds, zero = given
    words = low[PAIR // 2]
    if KIND.fp8:
        words <<= 8 - PAIR % 2 * 8
        values = _and_or(words >> 1, _BOTH * 0x3F80, words & _MINUS_ZEROS)
    elif KIND.high_bytes:
        lows = _look_up(words, zero, KIND.low_bytes, PAIR // 2)
        highs = _look_up(words, zero, KIND.high_bytes, PAIR // 2)
        values = _pick_bytes(lows, highs, 0x7362 if PAIR % 2 else 0x5140)
        if KIND.offset:
            values = _fma(values, _ONES, _pair_of(-KIND.offset))
    else:
        # A field stays where it lies in its byte. The exponent makes that place the units, so fp16 reads BASE + field.
        PLACE: tl.constexpr = PAIR * KIND.low % 8
        BASE: tl.constexpr = 1024 >> PLACE
        words >>= PAIR * KIND.low % 16 - PLACE
        values = _and_or(words, _BOTH * ((1 << KIND.low) - 1) << PLACE, _pair_of(BASE))
        if KIND.high:
            UP: tl.constexpr = PLACE + KIND.low - PAIR * KIND.high
            words = high[0] << UP if UP >= 0 else high[0] >> -UP
            values = _and_or(words, _BOTH * ((1 << KIND.high) - 1) << (PLACE + KIND.low), values)
        if KIND.zeros:
            values = _fma(values, _ONES, _for_pair(_fma(seconds, _ONES, _pair_of(-BASE)), PAIR))
        else:
            MIDDLE: tl.constexpr = 0 if KIND.minimums else 1 << (KIND.low + KIND.high - 1)
            values = _fma(values, _ONES, _pair_of(-BASE - MIDDLE))
    return _fma(values, _for_pair(scales, PAIR), _for_pair(seconds, PAIR) if KIND.minimums else _MINUS_ZEROS)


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
    UNITS: tl.constexpr = units.shape[0] // 32
    low = _load_plane(units + step * WORDS, KIND.low)
    high = _load_plane(units + step * WORDS + 64 * KIND.low, KIND.high) if KIND.high else ()
    scales, seconds = _load_levels(units + steps * WORDS, step, steps, group_shift, KIND)
    given = low, high, scales, seconds, group_shift >> 8
    w = tl.join(
        tl.join(_pair(given, KIND, 0), _pair(given, KIND, 2)), tl.join(_pair(given, KIND, 1), _pair(given, KIND, 3))
    )
    w = tl.join(w.to(tl.int16), (w >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    # [unit, g, t, half, 32 inputs, upper, two bits of the pair, input in pair]
    w = tl.reshape(w, (UNITS, 8, 4, 2, 2, 2, 2, 2, 2))
    w = tl.reshape(tl.permute(w, (0, 5, 1, 4, 6, 7, 2, 8, 3)), (16 * UNITS, 64, 2))
    if not _INTERPRETED:
        # This costs nothing. It hides the joins from Triton, which would else want four adjacent inputs in a lane.
        w = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [w], tl.float16, is_pure=False, pack=2)
    return tl.split(w)
