"""Lays out the runs of GPTQ, AWQ, EXL2 and the like for matmul_runs.c. Every tensor keeps its size, in panels."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.cpu.calls import address, function
from batching.ops.cpu.matmul import HostMatrix, InputForm
from batching.ops.matmul.base import Target
from batching.ops.quantized import FP8, Quantized

_PANEL = _CHUNK = 32
_TABLE_TYPES = torch.float32, torch.float16, torch.bfloat16, torch.uint8


def objection(matrix: Quantized) -> str | None:
    for run in matrix.runs:
        if run.bits < 2 or run.group_size % 16 or run.rows % _CHUNK:
            return f"a matrix has {run.rows} rows of {run.bits} bits in groups of {run.group_size}"
        if run.codebook and run.codebook != FP8 and run.bits != 4:
            return f"a matrix has a codebook of {len(run.codebook)} values"
        if run.minimums is not None or run.block_scales is not None:
            return "a matrix has minimums or block scales, but is none of ggml's types"
    return None


def of_runs(matrix: Quantized, outputs: int, target: Target) -> HostMatrix:
    """`outputs` are one expert's."""
    described, buffers = list[list[int]](), list[Tensor]()
    for run in matrix.runs:
        kept = {name: target.keep(_in_panels(tensor, outputs)).contiguous() for name, tensor in run.tensors.items()}
        words, chunks = kept["words"], run.rows // _CHUNK
        function("interleave", 3)(words.data_ptr(), words.shape[:2].numel() * chunks, run.bits)
        codebook, exponent = _as_integers(run.codebook) if run.codebook else (None, 0)
        fields = [chunks, run.bits, run.group_size, exponent, address(words), address(codebook)]
        for table in (kept["scales"], kept.get("zeros")):
            fields += (0, 0, 0) if table is None else (address(table), _TABLE_TYPES.index(table.dtype), table.shape[2])
        described.append(fields)
        buffers += kept.values()
    description = F.pad(torch.tensor(described), (0, 0, 0, 1))  # a row of zeros ends the list
    sizes = matrix.inputs, outputs, -(-outputs // _PANEL) * _PANEL, matrix.outputs // outputs
    return HostMatrix("runs", InputForm.IN_15_BITS, description, buffers, *sizes)


def _in_panels(tensor: Tensor, outputs: int) -> Tensor:
    """[rows, experts * outputs] to [experts, panels, rows, 32]."""
    by_expert = torch.unflatten(tensor, 1, (-1, outputs))
    if outputs % _PANEL:
        by_expert = F.pad(by_expert, (0, -outputs % _PANEL))
    return torch.unflatten(by_expert, 2, (-1, _PANEL)).permute(1, 2, 0, 3)


@cache
def _as_integers(codebook: tuple[float, ...]) -> tuple[Tensor, int]:
    """The table that `decode` takes, and the exponent of the integers' unit. None is above 4096."""
    if codebook == FP8:
        values, exponent = [-(2 ** max(1, field)) for field in range(16)], -3
    else:
        exponent = math.frexp(max(map(abs, codebook)))[1] - 12
        values = [round(value / 2**exponent) for value in codebook]
    return torch.tensor(values, dtype=torch.int16).view(torch.uint8).view(16, 2).T.repeat(1, 4), exponent
