"""Packs ggml's blocks and plain floats for the C kernels, in one pass and at their stored size. See strips.c.

A *strip* is 8 or 16 outputs whose weights are interleaved, so that each lane of a SIMD vector works on one output.
"""

import math
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.cpu.calls import bind_kernel, symbol_address
from batching.ops.cpu.matmul import ActivationFormat, PackedMatrix
from batching.ops.ggml import GRID_TYPES, IQ4_VALUES, block_size, grid_of
from batching.ops.matmul.base import MatmulTarget
from batching.ops.quantized import E2M1, GgmlBlocks

FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_WIDEST_STRIP = 16
_SCALE_COMES_LAST = {"Q3_K", "Q6_K", "TQ1_0", "TQ2_0"}


def pack_blocks(blocks: GgmlBlocks, expert_outputs: int, target: MatmulTarget) -> PackedMatrix:
    _, block_bytes = block_size(blocks.type_name)
    activation_format = ActivationFormat.IN_15_BITS if blocks.type_name == "Q8_0" else ActivationFormat.IN_8_BITS
    packed = _pack(blocks.type_name, activation_format, blocks.data, blocks.inputs, block_bytes, expert_outputs, target)
    return packed if blocks.global_scales is None else _with_global_scales(packed, blocks.global_scales)


def _with_global_scales(packed: PackedMatrix, global_scales: Tensor) -> PackedMatrix:
    by_expert = global_scales[:: packed.outputs].clone()
    inner = symbol_address(f"multiply_{packed.kind}"), symbol_address(f"read_{packed.kind}"), packed.struct.data_ptr()
    struct = torch.tensor([*inner, by_expert.data_ptr(), packed.padded_outputs])  # `Scaled` in types_scaled.c
    return replace(packed, kind="scaled", struct=struct, buffers=(*packed.buffers, packed.struct, by_expert))


def pack_floats(weight: Tensor, expert_outputs: int, target: MatmulTarget) -> PackedMatrix:
    kind = FLOAT_TYPES[weight.dtype]
    rows = weight.contiguous().view(torch.uint8)
    block_bytes = rows.shape[1]  # a whole row counts as one block
    return _pack(kind, ActivationFormat.FLOATS, rows, weight.shape[1], block_bytes, expert_outputs, target)


def _pack(
    kind: str,
    activation_format: ActivationFormat,
    rows: Tensor,
    inputs: int,
    block_bytes: int,
    expert_outputs: int,
    target: MatmulTarget,
) -> PackedMatrix:
    assert rows.stride(1) == 1
    experts = len(rows) // expert_outputs
    row_bytes = rows.shape[1]
    padded_outputs = math.ceil(expert_outputs / _WIDEST_STRIP) * _WIDEST_STRIP
    data = target.empty_bytes(experts * padded_outputs * row_bytes)
    sizes = experts, expert_outputs, padded_outputs, rows.stride(0), row_bytes, block_bytes
    pack_strips = bind_kernel("pack_strips", integers=9)
    pack_strips(rows.data_ptr(), data.data_ptr(), *sizes, kind in _SCALE_COMES_LAST)
    table = _lookup_table(kind)
    struct = torch.tensor([data.data_ptr(), row_bytes, table.data_ptr()])  # `Strips` in matmul.h
    return PackedMatrix(kind, activation_format, struct, (data, table), inputs, expert_outputs, padded_outputs, experts)


@cache
def _lookup_table(kind: str) -> Tensor:
    """A codebook of 16 signed bytes, and after it any grid, as types_grid.c describes it."""
    if kind not in GRID_TYPES:
        values = [2 * value for value in E2M1] if kind.endswith("FP4") else IQ4_VALUES
        return torch.tensor(values).to(torch.int8)
    distinct, codes = grid_of(kind).unique(return_inverse=True)
    halves = (8 * distinct + 1, 8 * distinct - 1) if kind.startswith("IQ1") else (distinct, -distinct)
    codebook = [F.pad(half, (0, 8 - len(distinct))) for half in halves]
    entries = codes if codes.shape[1] == 4 else codes[:, :4] | (codes[:, 4:] << 4)
    return torch.cat([*codebook, entries.flatten().to(torch.int8)])
