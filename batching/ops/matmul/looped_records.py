"""The MoE matmul in plain torch for experts in host memory. A record holds each tensor as the checkpoint gave it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from batching.ops.expert_records import CachedExperts, RecordWriter
from batching.ops.matmul import reference
from batching.ops.matmul.base import ExpertMatmul, ExpertWeights, MatmulTarget
from batching.ops.matmul.looped import multiply_in_a_loop
from batching.ops.matmul.records import add_dense_section
from batching.ops.quantized import Matrix, QuantizedMatrix
from batching.ops.reference.moe import Routes

# From the pool's lines, starting with an expert's record, to that expert's matrices.
_Reader = Callable[[Tensor], Sequence[Matrix]]


def looped_records(experts: ExpertWeights, target: MatmulTarget) -> ExpertMatmul:
    assert experts.records
    readers: Sequence[_Reader]
    if all(isinstance(piece, Tensor) for pieces in experts.projections for piece in pieces):
        section = add_dense_section(experts, target.dtype)
        readers = [lambda lines: [section.view(lines)]] * experts.count
    else:
        readers = _add_stored_section(experts.records, experts.by_expert())
    bias = experts.bias  # the closure must not keep the checkpoint's matrices alive

    def multiply(x: Tensor, routes: Routes, cached: CachedExperts) -> Tensor:
        starts = cached.starts.clamp(min=0).tolist()

        def multiply_one(expert: int, rows: Tensor) -> Tensor:
            matrices = readers[expert](cached.pool[starts[expert] :])
            return torch.cat([_multiply(rows, matrix) for matrix in matrices], dim=1)

        return multiply_in_a_loop(x, routes, multiply_one, bias)

    return multiply


def _multiply(x: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return x @ matrix.to(x.dtype).T
    return reference.multiply(x if matrix.order is None else x[:, matrix.order], [matrix])


def _add_stored_section(records: RecordWriter, experts: Sequence[Sequence[Matrix]]) -> list[_Reader]:
    parts_by_expert = []
    templates_by_expert = []
    for matrices in experts:
        parts: list[Tensor] = []
        templates_by_expert.append([_map_tensors(matrix, partial(_set_aside, parts)) for matrix in matrices])
        parts_by_expert.append(parts)
    offsets = records.add_section(parts_by_expert)
    return [partial(_read, *pair) for pair in zip(templates_by_expert, offsets, strict=True)]


def _set_aside(parts: list[Tensor], tensor: Tensor) -> Tensor:
    """Leaves only its shape and type."""
    parts.append(tensor)
    return tensor.to("meta")


def _read(templates: Sequence[Matrix], offsets: Sequence[int], lines: Tensor) -> list[Matrix]:
    record = lines.flatten().view(torch.uint8)
    remaining = iter(offsets)

    def view(template: Tensor) -> Tensor:
        first_byte = next(remaining)
        return record[first_byte : first_byte + template.nbytes].view(template.dtype).view(template.shape)

    return [_map_tensors(template, view) for template in templates]


def _map_tensors(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    return matrix.copied(change) if isinstance(matrix, QuantizedMatrix) else change(matrix)
