"""Decodes one step of a unit of an EXL3 trellis to fp16 or bf16, in registers. See repack_trellis.py for its layout."""

import triton
import triton.language as tl

from batching.ops import trellis
from batching.ops.triton.jit import jit
from batching.ops.triton.packed_words import (
    add,
    add_bytes,
    as_operands,
    deinterleave,
    fma,
    interleave,
    load_words,
    pick_bytes,
    to_bf16,
)

_MUL1 = tl.constexpr(int(trellis.Codebook.MUL1))
_FP16_1024 = tl.constexpr(0x6400)  # whose lowest bit counts ones


def _signed(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


_MASKS = tl.constexpr(_signed(0x10001 * trellis.HALF_MASK))
_FLIPS = tl.constexpr(_signed(0x10001 * trellis.HALF_FLIPS))
_MUL1_FACTORS = tl.constexpr(_signed(0x10001 * trellis.MUL1_FACTOR))
_MUL1_OFFSETS = tl.constexpr(_signed(0x10001 * trellis.MUL1_OFFSET))


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _multiplier(codebook: int) -> int:
    return (trellis.MULTIPLIERS[trellis.Codebook(codebook)] + (1 << 31)) % (1 << 32) - (1 << 31)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _addend(codebook: int) -> int:
    return trellis.ADDENDS[trellis.Codebook(codebook)]


@jit
def _load_columns(start: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """WIDTH adjacent words for each lane in one load, as that many of [lanes, 1]."""
    words = load_words((start + lanes * WIDTH)[:, None], WIDTH)
    if WIDTH == 4:
        even, odd = deinterleave(words)
        first, third = deinterleave(even)
        second, fourth = deinterleave(odd)
        columns = first, second, third, fourth
    elif WIDTH == 2:
        columns = deinterleave(words)
    else:
        columns = (words,)  # type: ignore[assignment]
    return columns


@jit
def _load_strands(start: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """The last word of the strands before a lane's, and then the WORDS of its own."""
    lanes = tl.arange(0, start.shape[0]) % 32
    LAST_WIDTH: tl.constexpr = min(4, WORDS & -WORDS)
    before = start + 32 * (WORDS - LAST_WIDTH) + (lanes + 28) % 32 * LAST_WIDTH + LAST_WIDTH - 1
    words = (load_words(before[:, None], 1),)
    for load in tl.static_range(WORDS // 4):
        words += _load_columns(start + 128 * load, lanes, 4)
    if WORDS & 2:
        words += _load_columns(start + 32 * (WORDS & ~3), lanes, 2)
    if WORDS & 1:
        words += _load_columns(start + 32 * (WORDS & ~1), lanes, 1)
    return words


@jit
def _state(windows: tl.tuple, WEIGHT: tl.constexpr) -> tl.tensor:
    """[lanes, 2], for both halves of the step. The state is the low 16 bits."""
    END: tl.constexpr = (WEIGHT + 1) * len(windows) // 2
    return windows[(END - 1) // 16] >> (16 - END % 16) % 16


@jit
def _hashes(windows: tl.tuple, FIRST: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tensor:
    """[lanes, 8]: of a strand's weights FIRST + (0, 4, 2, 6), for each half of the step."""
    lower = interleave(_state(windows, FIRST), _state(windows, FIRST + 2))
    upper = interleave(_state(windows, FIRST + 4), _state(windows, FIRST + 6))
    return (interleave(lower, upper) & 0xFFFF) * _multiplier(CODEBOOK) + _addend(CODEBOOK)


@jit
def _pair(windows: tl.tuple, PAIR: tl.constexpr, CODEBOOK: tl.constexpr, BF16: tl.constexpr) -> tl.tensor:
    """One of the four pairs of weights that a lane has for each 32 inputs and output, rounded as exllamav3 does."""
    even = _hashes(windows, 8 * PAIR, CODEBOOK)
    odd = _hashes(windows, 8 * PAIR + 1, CODEBOOK)
    if CODEBOOK == _MUL1:
        sums = pick_bytes(add_bytes(even, _FP16_1024), add_bytes(odd, _FP16_1024), 0x5410)
        values = fma(sums, _MUL1_FACTORS, _MUL1_OFFSETS, False)
    else:
        even = even & _MASKS ^ _FLIPS
        odd = odd & _MASKS ^ _FLIPS
        values = add(pick_bytes(even, odd, 0x5410), pick_bytes(even, odd, 0x7632), False)
    return to_bf16(values) if BF16 else values


@jit
def dequantize_step(start: tl.tensor, WORDS: tl.constexpr, CODEBOOK: tl.constexpr, BF16: tl.constexpr) -> tl.tuple:
    """The step's two halves, each [outputs, 64]. `start` has each lane's pointer to its unit's step."""
    words = _load_strands(start, WORDS)
    # A window is a halfword of a strand, below the one before it. It holds each state that ends in that halfword.
    windows = ()
    for index in tl.static_range(WORDS):
        first_half = pick_bytes(words[index + 1], words[index], 0x5410)
        second_half = pick_bytes(words[index + 1], words[index], 0x7632)
        windows += (interleave(first_half, second_half),)  # type: ignore[assignment]
    pairs = (
        _pair(windows, 0, CODEBOOK, BF16),
        _pair(windows, 1, CODEBOOK, BF16),
        _pair(windows, 2, CODEBOOK, BF16),
        _pair(windows, 3, CODEBOOK, BF16),
    )
    return as_operands(pairs, BF16)
