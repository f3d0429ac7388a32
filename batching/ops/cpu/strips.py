"""Lays out ggml's blocks and plain floats for the C kernels, in one pass and at their stored size. See strips.c."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.cpu.calls import function
from batching.ops.cpu.matmul import HostMatrix, InputForm
from batching.ops.ggml import GRID_TYPES, IQ4_VALUES, block_size, grid_of
from batching.ops.matmul.base import Target
from batching.ops.quantized import E2M1, Blocks

FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_WIDEST_STRIP = 16
_SCALE_COMES_LAST = {"Q3_K", "Q6_K", "TQ1_0", "TQ2_0"}


def of_blocks(blocks: Blocks, outputs: int, target: Target) -> HostMatrix:
    """`outputs` are one expert's."""
    block_bytes = block_size(blocks.type_name)[1]
    form = InputForm.IN_15_BITS if blocks.type_name == "Q8_0" else InputForm.IN_8_BITS
    return _pack(blocks.type_name, form, blocks.data, blocks.inputs, block_bytes, outputs, target)


def of_floats(weight: Tensor, outputs: int, target: Target) -> HostMatrix:
    rows = weight.contiguous().view(torch.uint8)
    return _pack(FLOAT_TYPES[weight.dtype], InputForm.FLOATS, rows, weight.shape[1], rows.shape[1], outputs, target)


def _pack(
    kind: str, form: InputForm, rows: Tensor, inputs: int, block_bytes: int, outputs: int, target: Target
) -> HostMatrix:
    assert rows.stride(1) == 1
    experts, row_bytes = len(rows) // outputs, rows.shape[1]
    padded = -(-outputs // _WIDEST_STRIP) * _WIDEST_STRIP
    data, table = target.allocate(experts * padded * row_bytes), _table(kind)
    sizes = experts, outputs, padded, rows.stride(0), row_bytes, block_bytes
    function("pack_strips", 9)(rows.data_ptr(), data.data_ptr(), *sizes, kind in _SCALE_COMES_LAST)
    description = torch.tensor([data.data_ptr(), row_bytes, table.data_ptr()])
    return HostMatrix(kind, form, description, (data, table), inputs, outputs, padded, experts)


@cache
def _table(kind: str) -> Tensor:
    """A codebook of 16 signed bytes, and after it any grid, as types_grid.c describes it."""
    if kind not in GRID_TYPES:
        values = [2 * value for value in E2M1] if kind.endswith("FP4") else IQ4_VALUES
        return torch.tensor(values).to(torch.int8)
    values, codes = grid_of(kind).unique(return_inverse=True)
    halves = (8 * values + 1, 8 * values - 1) if kind.startswith("IQ1") else (values, -values)
    codebook = [F.pad(half, (0, 8 - len(values))) for half in halves]
    entries = codes if codes.shape[1] == 4 else codes[:, :4] | codes[:, 4:] << 4
    return torch.cat([*codebook, entries.flatten().to(torch.int8)])
