"""Operations on words that each hold a pair of fp16 or bf16 values, none of which leaves its lane's registers.

Tensors are [lanes, n] int32. Triton would split such pairs and join them again, so a few instructions are written in
PTX, each beside the plain Triton that the interpreter runs.
"""

import triton
import triton.language as tl

from batching.ops.triton.jit import jit

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
BOTH_HALVES = tl.constexpr(0x10001)
MINUS_ZEROS = tl.constexpr(0x80008000 - (1 << 32))


@triton.constexpr_function  # type: ignore[untyped-decorator]
def pair_of(value: int, bf16: bool) -> int:
    """An integer other than 0, in both halves."""
    bias, mantissa = (127, 7) if bf16 else (15, 10)
    exponent = abs(value).bit_length() - 1
    half = (exponent + bias - 1 << mantissa) + (abs(value) << mantissa >> exponent)
    return 0x10001 * half - (0x7FFF8000 if value < 0 else 0)


@jit
def _ptx(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@jit
def as_float(bits: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """The low half, as fp32."""
    half = tl.cast(bits, tl.int16)
    if BF16:
        value = (half.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = half.to(tl.float16, bitcast=True).to(tl.float32)
    return value


@jit
def as_pair(low: tl.tensor, high: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Two fp32 values, rounded to the nearest."""
    if INTERPRETED:
        pair = _rounded(low, BF16) | _rounded(high, BF16) << 16
    else:
        CONVERT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if BF16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
        pair = _ptx(CONVERT, low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True), 0)
    return pair


@jit
def _rounded(value: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if BF16:
        bits = value.to(tl.int32, bitcast=True)
        half = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF
    else:
        half = value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    return half


@jit
def to_bf16(pairs: tl.tensor) -> tl.tensor:
    """From fp16."""
    return as_pair(as_float(pairs, False), as_float(pairs >> 16, False), True)


@jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        low = as_float(a, BF16) * as_float(b, BF16) + as_float(c, BF16)
        high = as_float(a >> 16, BF16) * as_float(b >> 16, BF16) + as_float(c >> 16, BF16)
        result = as_pair(low, high, BF16)
    elif BF16:
        result = _ptx("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        result = _ptx("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    return result


@jit
def add(a: tl.tensor, b: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Before sm_90, bf16 has no addition of its own."""
    return fma(a, pair_of(1, BF16), b, BF16)


@jit
def and_or(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return a & b | c if INTERPRETED else _ptx("lop3.b32 $0, $1, $2, $3, 0xea;", a, b, c)


@jit
def pick_bytes(a: tl.tensor, b: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `picks` names one of the eight bytes of `a` and `b`."""
    if INTERPRETED:
        source = a.to(tl.uint32).to(tl.int64) | b.to(tl.int64) << 32
        picked = 0
        for byte in tl.static_range(4):
            picked |= (source >> (picks >> 4 * byte & 15) * 8 & 255).to(tl.int32) << 8 * byte
    else:
        picked = _ptx("prmt.b32 $0, $1, $2, $3;", a, b, picks)
    return picked


@jit
def add_bytes(word: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """The sum of a word's four unsigned bytes, and the addend."""
    if INTERPRETED:
        total = addend + (word & 255) + (word >> 8 & 255) + (word >> 16 & 255) + (word >> 24 & 255)
    else:
        total = _ptx("dp4a.u32.u32 $0, $1, $2, $3;", word, 0x01010101, addend)
    return total


@jit
def broadcast_half(pairs: tl.tensor, UPPER: tl.constexpr) -> tl.tensor:
    """One half in both. Written so, it becomes an operand's modifier and not an instruction."""
    MOVE: tl.constexpr = "{.reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, " + ("{h, h};}" if UPPER else "{l, l};}")
    return (pairs >> 16 * UPPER & 0xFFFF) * BOTH_HALVES if INTERPRETED else _ptx(MOVE, pairs, 0, 0)


@jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@jit
def deinterleave(words: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    return tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2)))


@jit
def load_words(starts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[lanes, chunks] of pointers to [lanes, chunks * WIDTH] words. Triton gives a load's rows to the lanes in turn."""
    LANES: tl.constexpr = starts.shape[0]
    CHUNKS: tl.constexpr = starts.shape[1]
    rows = tl.reshape(tl.trans(starts), (CHUNKS * LANES, 1)) + tl.arange(0, WIDTH)
    words = tl.load(tl.multiple_of(rows, (4, 4 * WIDTH)))
    return tl.reshape(tl.permute(tl.reshape(words, (CHUNKS, LANES, WIDTH)), (1, 0, 2)), (LANES, CHUNKS * WIDTH))


@jit
def as_operands(pairs: tl.tuple, BF16: tl.constexpr) -> tl.tuple:
    """A step's weights as its two halves, each [outputs, 64], laid out as tensor cores take them.

    Each of the four `pairs` is [lanes, 8], by half, 32 inputs and output. Pair p of lane 4g + t lands on inputs
    8p + 2t and 8p + 2t + 1 of its 32.
    """
    UNITS: tl.constexpr = pairs[0].shape[0] // 32
    DTYPE: tl.constexpr = tl.bfloat16 if BF16 else tl.float16
    w = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    w = tl.join(w.to(tl.int16), (w >> 16).to(tl.int16))
    w = as_float(w, BF16) if INTERPRETED and BF16 else w.to(DTYPE, bitcast=True)  # the interpreter has no bf16 dot
    # [unit, g, t, half, 32 inputs, upper, two bits of the pair, input in pair]
    w = tl.reshape(w, (UNITS, 8, 4, 2, 2, 2, 2, 2, 2))
    w = tl.reshape(tl.permute(w, (0, 5, 1, 4, 6, 7, 2, 8, 3)), (16 * UNITS, 64, 2))
    if not INTERPRETED:
        # This costs nothing. It hides the joins from Triton, which would else want four adjacent inputs in a lane.
        w = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [w], w.dtype, is_pure=False, pack=2)
    return tl.split(w)
