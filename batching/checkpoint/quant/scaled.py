"""FP8, int8, MXFP4 and compressed-tensors' packed integers: a row for each output, and a grid of scales over them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant.config import block_shape
from batching.checkpoint.quant.packing import group_size, powers_of_two, sort_by_group
from batching.errors import ModelError
from batching.ops.quantized import E2M1, FP8, QuantizedMatrix, Run, unpack

_EXPONENT_DTYPES = torch.uint8, torch.float8_e8m0fnu  # of scales that are powers of two


def decode_fp8(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    return _decode(tensors["weight"], 8, FP8, tensors, config)


def decode_int8(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    return _decode(tensors["weight"].view(torch.uint8) ^ 128, 8, None, tensors, config)


def decode_mxfp4(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    exponents = tensors["weight_scale"]
    if exponents.dtype not in _EXPONENT_DTYPES:
        raise ModelError(f"Its scales are {exponents.dtype}, so it is not MXFP4.")
    # gpt-oss gives the 16 bytes of a group a dimension of their own.
    return _decode(tensors["weight_packed"].flatten(exponents.dim() - 1), 4, E2M1, tensors, config)


def decode_packed(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    rows = tensors["weight_packed"]
    bits = rows.shape[-1] * 32 // inputs
    if not 2 <= bits <= 8:
        raise ModelError(f"Rows of {rows.shape[-1]} words do not hold {inputs} inputs.")
    return _decode(rows, bits, None, tensors, config)


def expand_to_outputs(grid: Tensor, shape: tuple[int, ...], config: Mapping[str, Any]) -> Tensor:
    """Expands per-tensor, per-channel or per-block values to [*shape, groups].

    `shape` is (outputs,), or (experts, outputs).
    """
    if grid.shape[: len(shape) - 1] != shape[:-1]:
        raise ModelError(f"Scales of shape {tuple(grid.shape)} do not fit {shape[0]} experts.")
    if grid.dim() <= len(shape):
        grid = grid.reshape(*shape[:-1], -1, 1)
    outputs = shape[-1]
    count = grid.shape[-2]
    block = block_shape(config)
    if count == outputs:
        return grid
    if block and math.ceil(outputs / block[0]) == count:
        return grid.repeat_interleave(block[0], -2)[..., :outputs, :]
    if outputs % count or (block and count > 2):  # a fused gate and up may each have one scale
        raise ModelError(f"{count} rows of scales do not fit {outputs} outputs.")
    return grid.repeat_interleave(outputs // count, -2)


def unpack_zero_points(words: Tensor, bits: int, outputs: int) -> Tensor:
    """From words that are packed along the outputs to [..., outputs, groups], signed as the weights were."""
    fields = unpack(words.movedim(-2, 0).flatten(1), bits)[:outputs]
    signed = fields.short() - (1 << (bits - 1))
    return torch.unflatten(signed, 1, (*words.shape[:-2], -1)).movedim(0, -2)


def _decode(
    rows: Tensor,
    bits: int,
    codebook: tuple[float, ...] | None,
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
) -> QuantizedMatrix:
    if rows.shape[-1] * rows.element_size() % 4:
        raise ModelError(f"Its rows of {rows.shape[-1]} bytes are no whole number of 32-bit words.")

    def columns(grid: Tensor) -> Tensor:
        return expand_to_outputs(grid, rows.shape[:-1], config).flatten(0, -2).T

    scales = tensors["weight_scale" if "weight_scale" in tensors else "weight_scale_inv"]  # both multiply
    if scales.dtype in _EXPONENT_DTYPES:
        scales = powers_of_two(scales)
    zeros = None if codebook else tensors.get("weight_zero_point")
    if zeros is not None:
        if zeros.dtype == torch.int32:
            zeros = unpack_zero_points(zeros, bits, rows.shape[-2])
        zeros = columns((zeros.int() + (1 << (bits - 1))).byte())
    words = rows.flatten(0, -2).view(torch.int32).T
    scales = columns(scales)
    inputs = len(words) * 32 // bits
    run = Run(bits, group_size(inputs, len(scales)), words, scales, zeros, codebook=codebook)
    return sort_by_group(run, tensors.get("weight_g_idx"))
