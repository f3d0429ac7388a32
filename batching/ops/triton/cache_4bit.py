"""Rotates, packs and unpacks the vectors of a 4-bit KV cache. ops/reference/cache_4bit.py describes the format."""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference import cache_4bit
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.ops.triton.packed_words import BOTH_HALVES, add, and_or, as_float, as_pair, pair_of

KEY_ZERO = tl.constexpr(cache_4bit.KEY_ZERO)
VALUE_ZERO = tl.constexpr(cache_4bit.VALUE_ZERO)
_WORD_CODES = tl.constexpr(cache_4bit.WORD_CODES)
_NUMBERS_AT_ONCE = 512


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _butterfly_stages(dim: int) -> int:
    return (dim & -dim).bit_length() - 1  # of `hadamard_block`, which Triton would not call


@jit
def hadamard(x: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Rotates heads of DIM numbers, which lie side by side in `x` or are padded with zeros."""
    STAGES: tl.constexpr = _butterfly_stages(DIM)
    is_first = tl.arange(0, 2)[None, :, None] == 0
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(x, (x.numel >> stage + 1, 2, 1 << stage))
        sums = tl.sum(pairs, 1, keep_dims=True)
        x = tl.reshape(tl.where(is_first, sums, sums - 2 * pairs), x.shape)
    return x * 0.5 ** (STAGES / 2)


@jit
def hadamard_kernel(x: tl.tensor, count: int, DIM: tl.constexpr, AT_ONCE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    tl.store(x + at, hadamard(tl.load(x + at, at < count, 0.0).to(tl.float32), DIM), at < count)


def rotate_in_place(heads: Tensor) -> None:
    """`heads` is contiguous, with a head on its last axis."""
    head_dim = heads.shape[-1]
    at_once = max(_NUMBERS_AT_ONCE, cache_4bit.hadamard_block(head_dim))
    grid = (triton.cdiv(heads.numel(), at_once),)
    launch(hadamard_kernel, grid, heads, heads.numel(), DIM=head_dim, AT_ONCE=at_once, num_warps=2)


@jit
def store_packed(
    x: tl.tensor, words: tl.tensor, peaks: tl.tensor, top_bits: tl.tensor, slot: tl.tensor, DIM: tl.constexpr
) -> None:
    """Rounds one rotated head, [1, DIM padded with zeros], into `slot`. Only keys have `top_bits`."""
    ZERO: tl.constexpr = VALUE_ZERO if top_bits is None else KEY_ZERO
    WORDS: tl.constexpr = DIM // _WORD_CODES
    x = tl.reshape(x, (x.numel // _WORD_CODES, _WORD_CODES))
    lowest = tl.min(x)
    highest = tl.max(x)
    peak_bits = as_pair(tl.where(highest > -lowest, -highest, -lowest), tl.zeros_like(lowest), True)
    tl.store(peaks.to(tl.pointer_type(tl.int16)) + slot, peak_bits.to(tl.int16))
    peak = as_float(peak_bits, True)
    to_code = ZERO / tl.where(peak == 0, 1.0, peak)
    codes = tl.minimum(tl.maximum(tl.floor(x * to_code + (ZERO + 0.5)), 0), 2 * ZERO - 1).to(tl.int32)

    members = tl.arange(0, _WORD_CODES)[None, :]
    columns = tl.arange(0, x.shape[0])
    at = slot * WORDS + columns
    tl.store(words + at, tl.sum((codes & 15) << members // 2 * 4 + members % 2 * 16, 1), columns < WORDS)
    if top_bits is not None:
        tl.store(top_bits + at, tl.sum(codes >> 4 << members, 1), columns < WORDS)


@jit
def load_codes(
    words: tl.tensor, top_bits: tl.tensor, slots: tl.tensor, live: tl.tensor, DIM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The codes of these slots, less the middle one: [slots, DIM padded]."""
    BF16: tl.constexpr = DTYPE.is_bf16()
    WORDS: tl.constexpr = DIM // _WORD_CODES
    columns = tl.arange(0, triton.next_power_of_2(WORDS))[None, :]
    at = (slots * WORDS)[:, None] + columns
    written = live[:, None] & (columns < WORDS)
    low = tl.load(words + at, written, 0)
    top = None
    if top_bits is not None:
        top = tl.load(top_bits + at, written, 0).to(tl.int32)
        top = top << 4 | top << 19  # the first pair's are now bit 4 of each half
    even = tl.join(_code_pair(low, top, 0, BF16), _code_pair(low, top, 2, BF16))
    odd = tl.join(_code_pair(low, top, 1, BF16), _code_pair(low, top, 3, BF16))
    pairs = tl.join(even, odd)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    halves = tl.reshape(halves, (low.shape[0], _WORD_CODES * low.shape[1]))
    return halves.to(tl.bfloat16 if BF16 else tl.float16, bitcast=True).to(DTYPE)


@jit
def _code_pair(low: tl.tensor, top: tl.tensor, PAIR: tl.constexpr, BF16: tl.constexpr) -> tl.tensor:
    """Two codes as 16-bit floats. Each goes into the mantissa of a power of two, which spares a slow conversion."""
    BASE: tl.constexpr = 128 if BF16 else 1024
    ZERO: tl.constexpr = VALUE_ZERO if top is None else KEY_ZERO
    pair = and_or(low >> 4 * PAIR, 15 * BOTH_HALVES, pair_of(BASE, BF16))
    if top is not None:
        pair = and_or(top >> 2 * PAIR, 16 * BOTH_HALVES, pair)
    return add(pair, pair_of(-BASE - ZERO, BF16), BF16)
