"""The form of a matrix in safetensors files, from the shapes and types of its tensors."""

import math
from collections.abc import Mapping
from itertools import groupby, pairwise
from typing import Any

from batching.checkpoint.quant.config import qweight_layout
from batching.checkpoint.safetensors.headers import TensorHeaders
from batching.memory.forms import Form, RunForm, floats


def folder_form(tensors: TensorHeaders, name: str, inputs: int, quantization: Mapping[str, Any]) -> Form:
    """`name` may be a stack of experts. The cases are those of model/formats."""
    if f"{name}.q_weight" in tensors:
        return _exl2(tensors, name, inputs)
    if f"{name}.qweight" in tensors:
        groups, outputs = tensors[f"{name}.scales"].shape
        bits = 32 * tensors[f"{name}.qzeros"].shape[1] // outputs
        # The loader drops the zero points of a symmetric GPTQ matrix, and never AWQ's.
        zeros = qweight_layout(quantization) == "gemm" or not quantization.get("sym", True)
        return Form((RunForm(bits, _group_size(inputs, groups), zeros=zeros),), prefers_humming=True)
    if f"{name}.weight.absmax" in tensors:
        block = 2 * tensors[f"{name}.weight"].size_bytes // tensors[f"{name}.weight.absmax"].shape[0]
        return Form((RunForm(4, math.gcd(inputs, block), 4, codebook=True),))
    if f"{name}.SCB" in tensors:
        return Form((RunForm(8, None, 4),))
    for scales in (f"{name}.weight_scale", f"{name}.weight_scale_inv"):
        if scales in tensors:
            return _scaled(tensors, name, scales, inputs)
    return floats(tensors[f"{name}.weight"].item_bytes)


def _group_size(inputs: int, groups: int) -> int | None:
    return None if groups == 1 else 1 << (math.ceil(inputs / groups) - 1).bit_length()


def _scaled(tensors: TensorHeaders, name: str, scales_name: str, inputs: int) -> Form:
    """FP8, int8, MXFP4 or packed integers. Each output gets its own copy of a block's scale."""
    is_packed = f"{name}.weight_packed" in tensors
    weights, scales = tensors[f"{name}.weight_packed" if is_packed else f"{name}.weight"], tensors[scales_name]
    bits = 8
    if is_packed:
        bits = 32 * weights.shape[-1] // inputs if weights.dtype == "I32" else 4
    codebook = weights.dtype not in ("I32", "I8")
    has_groups = len(scales.shape) >= min(3, len(weights.shape))
    group_size = _group_size(inputs, scales.shape[-1]) if has_groups else None
    zeros = not codebook and f"{name}.weight_zero_point" in tensors
    run = RunForm(bits, group_size, max(2, scales.item_bytes), zeros, codebook=codebook)
    return Form((run,), prefers_humming=weights.dtype == "I32")


def _exl2(tensors: TensorHeaders, name: str, inputs: int) -> Form:
    """Only a small tensor tells the widths: each group's bits, and its first row of words."""
    listed = tensors.read(f"{name}.q_groups").tolist()
    starts = [*(start & 0xFFFF for start in listed[1::2]), tensors[f"{name}.q_weight"].shape[0]]
    groups = [
        (bits, 32 * (end - start) // bits) for bits, (start, end) in zip(listed[::2], pairwise(starts), strict=True)
    ]
    runs = []
    for bits, alike in groupby(groups, lambda group: group[0]):
        sizes = [size for _, size in alike]
        runs.append(RunForm(bits, sizes[0], share=sum(sizes) / inputs))
    return Form(tuple(runs))
