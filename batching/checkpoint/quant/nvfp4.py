"""NVFP4: a weight is an E2M1 value, times an E4M3 scale for each 16 inputs, times a global scale for its matrix.

It is read into ggml's blocks of that type, which hold the same bits and which every backend has a kernel for.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant import ggml
from batching.errors import ModelError
from batching.ops.quantized import E2M1, QuantizedMatrix, Run

GROUP_SIZE = 16
_BLOCK_GROUPS = 4


def decode_compressed_tensors(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    """Its global scale divides."""
    return _decode(tensors["weight_packed"], tensors["weight_scale"], 1 / tensors["weight_global_scale"].float())


def decode_modelopt(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    return _decode(tensors["weight"], tensors["weight_scale"], tensors["weight_scale_2"].float())


def _decode(nibbles: Tensor, scales: Tensor, global_scales: Tensor) -> QuantizedMatrix:
    """`nibbles` is [outputs, inputs / 2], with the even inputs in the low bits, or a stack of experts' such."""
    if scales.dtype != torch.float8_e4m3fn:
        raise ModelError(f"Its scales are {scales.dtype}, so it is not NVFP4.")
    groups, leftover = divmod(2 * nibbles.shape[-1], GROUP_SIZE)
    if leftover or scales.shape != (*nibbles.shape[:-1], groups):
        raise ModelError(f"Scales of shape {tuple(scales.shape)} are not one for each {GROUP_SIZE} of its weights.")
    global_scales = _for_each_output(global_scales, nibbles.shape[:-1])
    nibbles = nibbles.flatten(0, -2)
    scales = scales.flatten(0, -2)
    if groups % _BLOCK_GROUPS:  # they fill no whole number of blocks
        run = Run(4, GROUP_SIZE, nibbles.view(torch.int32).T, scales.float().T * global_scales, codebook=E2M1)
        return QuantizedMatrix((run,), None)
    matrix = ggml.decode("NVFP4", _as_blocks(nibbles, scales), groups * GROUP_SIZE, nibbles.device, global_scales)
    assert isinstance(matrix, QuantizedMatrix)
    return matrix


def _for_each_output(global_scales: Tensor, shape: torch.Size) -> Tensor:
    """`shape` is (outputs,), or (experts, outputs)."""
    experts = shape[:-1].numel()
    if global_scales.numel() != experts:
        raise ModelError(f"It has {global_scales.numel()} global scales, and not {experts}.")
    if not global_scales.isfinite().all():
        raise ModelError("Its global scale is no finite number.")
    return global_scales.flatten().repeat_interleave(shape[-1])


def _as_blocks(nibbles: Tensor, scales: Tensor) -> Tensor:
    """A block has four scales, and then four groups in which a byte holds inputs i and i + 8."""
    outputs = len(nibbles)
    first_eights, last_eights = nibbles.view(outputs, -1, 2, 4).unbind(2)
    even = (first_eights & 0x0F) | (last_eights << 4)
    odd = (first_eights >> 4) | (last_eights & 0xF0)
    groups = torch.stack([even, odd], -1).view(outputs, -1, _BLOCK_GROUPS * GROUP_SIZE // 2)
    return torch.cat([scales.view(torch.uint8).view(outputs, -1, _BLOCK_GROUPS), groups], -1).flatten(1)
