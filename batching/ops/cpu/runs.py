"""Packs the runs (see `Run`) of GPTQ, AWQ, EXL2 and the like for matmul_runs.c. Every tensor keeps its size.

Tensors are cut into *panels* of 32 outputs, which one call of the kernel computes. A *chunk* is 32 inputs.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.cpu.calls import address, bind_kernel
from batching.ops.cpu.matmul import ActivationFormat, PackedMatrix
from batching.ops.matmul.base import MatmulTarget
from batching.ops.quantized import FP8, QuantizedMatrix

_PANEL = 32
_CHUNK = 32
_TABLE_TYPES = torch.float32, torch.float16, torch.bfloat16, torch.uint8  # in the order of the enum in vectors.h


def unsupported_reason(matrix: QuantizedMatrix) -> str | None:
    for run in matrix.runs:
        if run.bits < 2 or run.group_size % 16 or run.rows % _CHUNK:
            return f"a matrix has {run.rows} rows of {run.bits} bits in groups of {run.group_size}"
        if run.codebook and run.codebook != FP8 and run.bits != 4:
            return f"a matrix has a codebook of {len(run.codebook)} values"
        if run.minimums is not None or run.block_scales is not None:
            return "a matrix has minimums or block scales, but is none of ggml's types"
    return None


def pack_runs(matrix: QuantizedMatrix, expert_outputs: int, target: MatmulTarget) -> PackedMatrix:
    interleave = bind_kernel("interleave", integers=3)
    structs = []
    buffers: list[Tensor] = []
    for run in matrix.runs:
        kept = {}
        for name, tensor in run.tensors.items():
            kept[name] = target.keep(_in_panels(tensor, expert_outputs)).contiguous()
        buffers += kept.values()

        words = kept["words"]
        experts, panels, _, _ = words.shape
        chunks = run.rows // _CHUNK
        interleave(address(words), experts * panels * chunks, run.bits)

        codebook, unit_exponent = _integer_codebook(run.codebook) if run.codebook else (None, 0)
        sizes = chunks, run.bits, run.group_size, unit_exponent
        tables = *_table_struct(kept["scales"]), *_table_struct(kept.get("zeros"))
        structs.append([*sizes, address(words), address(codebook), *tables])
    structs.append([0] * len(structs[0]))  # ends the list
    return PackedMatrix(
        kind="runs",
        activation_format=ActivationFormat.IN_15_BITS,
        struct=torch.tensor(structs),
        buffers=buffers,
        inputs=matrix.inputs,
        outputs=expert_outputs,
        padded_outputs=math.ceil(expert_outputs / _PANEL) * _PANEL,
        experts=matrix.outputs // expert_outputs,
    )


def _table_struct(table: Tensor | None) -> tuple[int, ...]:
    """`Table` in matmul_runs.c."""
    if table is None:
        return 0, 0, 0
    return address(table), _TABLE_TYPES.index(table.dtype), table.shape[2]


def _in_panels(tensor: Tensor, expert_outputs: int) -> Tensor:
    """[rows, experts * outputs] to [experts, panels, rows, 32]."""
    by_expert = torch.unflatten(tensor, 1, (-1, expert_outputs))
    if expert_outputs % _PANEL:
        by_expert = F.pad(by_expert, (0, -expert_outputs % _PANEL))
    return torch.unflatten(by_expert, 2, (-1, _PANEL)).permute(1, 2, 0, 3)


@cache
def _integer_codebook(codebook: tuple[float, ...]) -> tuple[Tensor, int]:
    """The table that `decode` in matmul_runs.c takes, and the exponent of the integers' unit. None is above 4096."""
    if codebook == FP8:
        unit_exponent = -3
        values = [-(2 ** max(1, field)) for field in range(16)]
    else:
        _, largest_exponent = math.frexp(max(map(abs, codebook)))
        unit_exponent = largest_exponent - 12
        values = [round(value / 2**unit_exponent) for value in codebook]
    low_and_high_bytes = torch.tensor(values, dtype=torch.int16).view(torch.uint8).view(16, 2).T
    return low_and_high_bytes.repeat(1, 4), unit_exponent
