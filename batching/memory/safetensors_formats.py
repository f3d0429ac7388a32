"""Tells the format of a matrix in safetensors files from the shapes and dtypes of its tensors."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from batching.checkpoint.quant.config import qweight_layout
from batching.checkpoint.quant.groups import exl2_groups, power_of_two_group_size
from batching.checkpoint.safetensors.headers import TensorHeaders
from batching.memory.matrix_formats import MatrixFormat, RunFormat, float_format

# A module has one of these, whatever its format.
WEIGHTS_PARTS = "weight", "qweight", "weight_packed", "q_weight", "trellis"


def safetensors_format(tensors: TensorHeaders, name: str, inputs: int, quantization: Mapping[str, Any]) -> MatrixFormat:
    """`name` may be a stack of experts. The cases are those of checkpoint/quant/formats.py."""
    if f"{name}.q_weight" in tensors:
        return _exl2_format(tensors, name, inputs)
    if f"{name}.trellis" in tensors:
        return MatrixFormat(trellis_bits=tensors[f"{name}.trellis"].shape[2] / 16)
    if f"{name}.weight_global_scale" in tensors or f"{name}.weight_scale_2" in tensors:
        return _nvfp4_format(inputs)
    if f"{name}.qweight" in tensors:
        return _gptq_or_awq_format(tensors, name, inputs, quantization)
    if f"{name}.weight.absmax" in tensors:  # bitsandbytes in 4 bits
        weight_count = 2 * tensors[f"{name}.weight"].size_bytes
        block_size = weight_count // tensors[f"{name}.weight.absmax"].shape[0]
        return MatrixFormat((RunFormat(4, math.gcd(inputs, block_size), scale_bytes=4, codebook=True),))
    if f"{name}.SCB" in tensors:  # bitsandbytes in 8 bits
        return MatrixFormat((RunFormat(8, None, scale_bytes=4),))
    for scales_name in (f"{name}.weight_scale", f"{name}.weight_scale_inv"):
        if scales_name in tensors:
            return _scaled_format(tensors, name, scales_name, inputs)
    return float_format(tensors[f"{name}.weight"].item_bytes)


def _group_size(inputs: int, groups: int) -> int | None:
    return None if groups == 1 else power_of_two_group_size(inputs, groups)


def _gptq_or_awq_format(
    tensors: TensorHeaders, name: str, inputs: int, quantization: Mapping[str, Any]
) -> MatrixFormat:
    groups, outputs = tensors[f"{name}.scales"].shape
    bits = 32 * tensors[f"{name}.qzeros"].shape[1] // outputs
    # The loader drops the zero points of a symmetric GPTQ matrix, and never AWQ's.
    is_awq = qweight_layout(quantization) == "gemm"
    has_zeros = is_awq or not quantization.get("sym", True)
    return MatrixFormat((RunFormat(bits, _group_size(inputs, groups), zeros=has_zeros),), prefers_humming=True)


def _scaled_format(tensors: TensorHeaders, name: str, scales_name: str, inputs: int) -> MatrixFormat:
    """FP8, int8, MXFP4 or packed integers. Each output gets its own copy of a block's scale."""
    if f"{name}.weight_packed" in tensors:
        weights = tensors[f"{name}.weight_packed"]
        bits = 32 * weights.shape[-1] // inputs if weights.dtype == "I32" else 4
    else:
        weights = tensors[f"{name}.weight"]
        bits = 8
    scales = tensors[scales_name]
    has_groups = len(scales.shape) >= min(3, len(weights.shape))
    is_transposed = len(weights.shape) == 3 and weights.shape[1] == inputs != weights.shape[2] and bits == 8
    group_axis = -2 if is_transposed else -1
    is_integer = weights.dtype in ("I32", "I8")
    run = RunFormat(
        bits,
        group_size=_group_size(inputs, scales.shape[group_axis]) if has_groups else None,
        scale_bytes=max(2, scales.item_bytes),
        zeros=is_integer and f"{name}.weight_zero_point" in tensors,
        codebook=not is_integer,
    )
    return MatrixFormat((run,), prefers_humming=weights.dtype == "I32")


def _nvfp4_format(inputs: int) -> MatrixFormat:
    """It is read into ggml's blocks if it fills whole ones. A run has the global scale multiplied into its scales."""
    run = RunFormat(4, 16, scale_bytes=4, codebook=True)
    if inputs % 64:
        return MatrixFormat((run,))
    return MatrixFormat((run._replace(fp8_scales=True),), stored_bytes=36 / 64)


def _exl2_format(tensors: TensorHeaders, name: str, inputs: int) -> MatrixFormat:
    """No header tells the bit widths, so this reads one small tensor."""
    q_groups = tensors.read_numpy(f"{name}.q_groups").tolist()
    groups = exl2_groups(q_groups, tensors[f"{name}.q_weight"].shape[0])
    runs = []
    for bits, same_width in groupby(groups, lambda group: group.bits):
        sizes = [group.size for group in same_width]
        runs.append(RunFormat(bits, sizes[0], share=sum(sizes) / inputs))
    return MatrixFormat(tuple(runs))
