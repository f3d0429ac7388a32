"""ggml's block types, which GGUF files hold. A row of the file is one output: blocks of 32 or 256 weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant import ggml_grids
from batching.checkpoint.quant.packing import as_columns, bit_fields, decode_in_slices, pack_words, powers_of_two
from batching.ops.ggml import IQ4_VALUES, Q4_ZERO, block_size
from batching.ops.quantized import E2M1, GgmlBlocks, Matrix, QuantizedMatrix, Run

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _fields(data: Tensor, bits: int, span: int) -> Tensor:
    """Each `span` bytes hold `span` fields in their lowest bits, then as many in the next bits, and so on."""
    spans = data.unflatten(-1, (-1, span))
    return bit_fields(spans, bits).movedim(0, -2).flatten(-3)


def _as_float16(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16)


def _run(bits: int, group: int, fields: Tensor, codebook: tuple[float, ...] | None = None, **rest: Tensor) -> Run:
    columns: dict[str, Any] = {name: as_columns(tensor) for name, tensor in rest.items()}
    return Run(bits, group, pack_words(fields, bits), codebook=codebook, **columns)


# Each decoder below takes [outputs, blocks, bytes] of uint8, and splits a block as ggml's struct of that name does.


def _q4_0(blocks: Tensor, codebook: tuple[float, ...] | None = None) -> Run:
    scale, low = blocks.split([2, 16], -1)
    return _run(4, 32, _fields(low, 4, 16), codebook, scales=_as_float16(scale))


def _q4_zero(blocks: Tensor) -> Run:
    scale, zero, low = blocks.split([2, 1, 16], -1)
    return _run(4, 32, _fields(low, 4, 16), scales=_as_float16(scale), zeros=zero)


def _q4_1(blocks: Tensor) -> Run:
    scale, offset, low = blocks.split([2, 2, 16], -1)
    return _run(4, 32, _fields(low, 4, 16), scales=_as_float16(scale), minimums=-_as_float16(offset))


def _q5_0(blocks: Tensor) -> Run:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return _run(5, 32, _fields(low, 4, 16) | _fields(high, 1, 1) << 4, scales=_as_float16(scale))


def _q5_1(blocks: Tensor) -> Run:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    fields = _fields(low, 4, 16) | _fields(high, 1, 1) << 4
    return _run(5, 32, fields, scales=_as_float16(scale), minimums=-_as_float16(offset))


def _q8_0(blocks: Tensor) -> Run:
    scale, signed = blocks.split([2, 32], -1)
    return _run(8, 32, signed ^ 128, scales=_as_float16(scale))


def _with_minimums(bits: int, group: int, fields: Tensor, scales: Tensor, minimums: Tensor, factors: Tensor) -> Run:
    block_scales, block_minimums = _as_float16(factors).split(1, -1)
    return _run(
        bits,
        group,
        fields,
        scales=scales.char(),
        minimums=minimums.char(),
        block_scales=block_scales,
        block_minimums=block_minimums,
    )


def _q2_k(blocks: Tensor) -> Run:
    pairs, low, factors = blocks.split([16, 64, 4], -1)
    return _with_minimums(2, 16, _fields(low, 2, 32), pairs & 15, pairs >> 4, factors)


def _q3_k(blocks: Tensor) -> Run:
    high, low, scales_low, scales_high, factor = blocks.split([32, 64, 8, 4, 2], -1)
    scales = (_fields(scales_low, 4, 8) | _fields(scales_high, 2, 4) << 4).char() - 32
    fields = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return _run(3, 16, fields, scales=scales, block_scales=_as_float16(factor))


def _six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums. The last four of each keep their top bits above the first four."""
    scales, minimums, rest = data.split(4, -1)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1),
    )


def _q4_k(blocks: Tensor) -> Run:
    factors, pairs, low = blocks.split([4, 12, 128], -1)
    return _with_minimums(4, 32, _fields(low, 4, 32), *_six_bit_pairs(pairs), factors)


def _q5_k(blocks: Tensor) -> Run:
    factors, pairs, high, low = blocks.split([4, 12, 32, 128], -1)
    fields = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return _with_minimums(5, 32, fields, *_six_bit_pairs(pairs), factors)


def _q6_k(blocks: Tensor) -> Run:
    low, high, scales, factor = blocks.split([128, 64, 16, 2], -1)
    fields = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _run(6, 16, fields, scales=scales.view(torch.int8), block_scales=_as_float16(factor))


def _iq4_xs(blocks: Tensor) -> Run:
    factor, scales_high, scales_low, low = blocks.split([2, 2, 4, 128], -1)
    scales = (_fields(scales_low, 4, 1) | _fields(scales_high, 2, 1) << 4).char() - 32
    return _run(4, 32, _fields(low, 4, 16), IQ4_VALUES, scales=scales, block_scales=_as_float16(factor))


def _mxfp4(blocks: Tensor) -> Run:
    exponent, low = blocks.split([1, 16], -1)
    return _run(4, 32, _fields(low, 4, 16), E2M1, scales=powers_of_two(exponent))


def _nvfp4(blocks: Tensor) -> Run:
    scales, low = blocks.split([4, 32], -1)
    # Unsigned E4M3 is the top of an fp16 that is 256 times smaller. Its NaN counts as zero.
    small = _as_float16((scales.masked_fill(scales == 127, 0) & 127).short() << 7)
    return replace(_run(4, 16, _fields(low, 4, 8), E2M1, scales=small * 256), fp8_scales=True)


def _ternary(digits: Tensor, scale: Tensor) -> Run:
    """Digits 0, 1 and 2 stand for -1, 0 and 1."""
    return _run(2, 256, digits, scales=_as_float16(scale), minimums=_as_float16(scale))


def _tq1_0(blocks: Tensor) -> Run:
    """A byte is a fraction in base 3. Multiplying it by 3 moves its next digit up."""
    *spans, scale = blocks.split([32, 16, 4, 2], -1)
    shifted = []
    for span, digits_per_byte in zip(spans, (5, 5, 4), strict=True):
        shifted += [span * 3**place for place in range(digits_per_byte)]
    digits = (torch.cat(shifted, -1).short() * 3 >> 8).byte()
    return _ternary(digits, scale)


def _tq2_0(blocks: Tensor) -> Run:
    low, scale = blocks.split([64, 2], -1)
    return _ternary(_fields(low, 2, 32), scale)


_DECODERS: dict[str, Callable[[Tensor], Run]] = {
    "Q4_0": _q4_0,
    Q4_ZERO: _q4_zero,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: _q4_0(blocks, IQ4_VALUES),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
    **ggml_grids.DECODERS,
}
QUANTIZED_TYPES = frozenset(_DECODERS) - {Q4_ZERO}


def decodable(type_name: str) -> bool:
    return type_name in _FLOAT_DTYPES or type_name in QUANTIZED_TYPES


def decode(
    type_name: str, rows: Tensor, inputs: int, device: torch.device, global_scales: Tensor | None = None
) -> Matrix:
    """From [outputs, bytes] of uint8 on the host. A matrix of floats stays there, as [outputs, inputs]."""
    if type_name in _FLOAT_DTYPES:
        weight = rows.view(_FLOAT_DTYPES[type_name])
        return weight if global_scales is None else (weight * global_scales[:, None]).to(weight.dtype)
    blocks = GgmlBlocks(type_name, rows, inputs, _as_run, global_scales)
    return QuantizedMatrix(blocks.map(lambda tensor: tensor.to(device)), None)


def _as_run(matrix: GgmlBlocks) -> Run:
    blocks = matrix.data.unflatten(1, (-1, block_size(matrix.type_name)[1]))
    run = decode_in_slices(len(blocks), matrix.inputs, lambda chosen: _DECODERS[matrix.type_name](blocks[chosen]))
    return run if matrix.global_scales is None else run.times(matrix.global_scales)
