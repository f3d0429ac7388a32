"""Checks the matmul of every quantized type, alone and as MoE experts, against float32 on the host."""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from batching.layers.weight_buffers import WeightBuffers
from batching.ops.matmul.base import MatmulTarget
from batching.ops.matmul.choice import INSTALL_HINTS, MatmulChooser
from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from batching.report import matrices
from batching.report.checks import Checks, CheckSkipped, Setup, require_below
from batching.report.dtypes import choose_dtypes, require_triton

_TOLERANCES = {torch.float16: 0.005, torch.bfloat16: 0.02}
_EXPERTS = 4
_INTERPRETED_CAPABILITY = 8, 6
_BEYOND_FP16 = 2.0**17


class _Sizes(NamedTuple):
    """These are the sizes of a checked matrix, and of the batches that it multiplies."""

    outputs: int
    inputs: int
    batch_sizes: tuple[int, ...]


_LINEAR = _Sizes(656, 2048, (1, 13, 29, 300))  # a batch for each size of tile, and no whole number of tiles of outputs
_MOE = _Sizes(144, 1024, (1, 150))  # one token, whose slots are not sorted, and enough for the largest tile
_REHEARSED_LINEAR = _Sizes(16, 256, (2,))
_REHEARSED_MOE = _Sizes(16, 256, (1,))


def checks(setup: Setup) -> Checks:
    listed: Checks = {}
    for dtype_name, dtype in choose_dtypes(setup).items():
        for name, make_matrix in matrices.TYPES.items():
            listed[f"{name} in {dtype_name}"] = partial(_check_linear, setup, "triton", make_matrix, dtype)
        if not setup.is_rehearsal:
            for name, make_matrix in matrices.INTEGERS.items():
                listed[f"{name} in {dtype_name}, on humming"] = partial(
                    _check_linear, setup, "humming", make_matrix, dtype
                )
        for name, make_matrix in {"16 bits": matrices.dense, **matrices.TYPES}.items():
            listed[f"experts of {name} in {dtype_name}"] = partial(_check_experts, setup, make_matrix, dtype)
    return listed


def _check_linear(setup: Setup, backend: str, make_matrix: matrices.MatrixFactory, dtype: torch.dtype) -> str:
    if backend == "humming" and not find_spec("humming"):
        raise CheckSkipped(f"humming is not installed. {INSTALL_HINTS['humming']}")
    outputs, inputs, batch_sizes = _REHEARSED_LINEAR if setup.is_rehearsal else _LINEAR
    chooser = _chooser(setup, backend, dtype)
    matrix, weights = make_matrix(outputs, inputs, setup.device.torch)
    assert isinstance(matrix, QuantizedMatrix)
    matmul = chooser.build([matrix])
    errors = []
    for tokens in batch_sizes:
        x = _random_inputs(tokens, inputs, dtype)
        errors.append(_row_errors(matmul(x.to(setup.device.torch)), x.float() @ weights.T))
    return _require_small(errors, dtype)


def _check_experts(setup: Setup, make_matrix: matrices.MatrixFactory, dtype: torch.dtype) -> str:
    outputs, inputs, batch_sizes = _REHEARSED_MOE if setup.is_rehearsal else _MOE
    chooser = _chooser(setup, "triton", dtype)
    device = setup.device.torch
    stack, weights = make_matrix(_EXPERTS * outputs, inputs, device)
    matmul = chooser.build_experts([[stack]], _EXPERTS, None)
    errors = []
    for tokens in batch_sizes:
        x = _random_inputs(tokens, inputs, dtype)
        chosen = torch.rand(tokens, _EXPERTS).topk(2).indices
        routes = Routes(chosen.int().to(device), torch.ones(tokens, 2, device=device))
        by_expert = (x.float() @ weights.T).view(tokens, _EXPERTS, outputs)
        expected = by_expert[torch.arange(tokens)[:, None], chosen].flatten(0, 1)
        errors.append(_row_errors(matmul(x.to(device), routes), expected))
    return _require_small(errors, dtype)


def _chooser(setup: Setup, backend: str, dtype: torch.dtype) -> MatmulChooser:
    """With one backend, so that no other can stand in."""
    require_triton(setup, dtype)
    torch.manual_seed(0)
    device = setup.device
    keep = WeightBuffers(device.torch, 0).keep
    capability = _INTERPRETED_CAPABILITY if setup.is_rehearsal else device.capability
    return MatmulChooser([backend], backend, MatmulTarget(device.torch, dtype, device.processors, capability, keep))


def _random_inputs(tokens: int, inputs: int, dtype: torch.dtype) -> Tensor:
    x = torch.randn(tokens, inputs)
    if dtype == torch.bfloat16:
        x[-1] *= _BEYOND_FP16  # Gemma has such inputs
    return x.to(dtype)


def _row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """One wrong token must not hide among hundreds of right ones."""
    errors: Tensor = (found.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors


def _require_small(errors: list[Tensor], dtype: torch.dtype) -> str:
    return require_below(float(torch.cat(errors).max()), _TOLERANCES[dtype], "a token's result is off")
