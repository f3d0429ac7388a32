"""The matmul of every quantized type, alone and as experts, against float32 on the host."""

from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from batching.layers.weight_buffers import WeightBuffers
from batching.ops.matmul.base import Target
from batching.ops.matmul.choice import INSTALL_HINTS, MatmulChooser
from batching.ops.quantized import Quantized
from batching.ops.reference.moe import Routes
from batching.report import matrices
from batching.report.checks import Checks, NotRun, Setup, require_below
from batching.report.dtypes import choose_dtypes, require_triton

_TOLERANCES = {torch.float16: 0.005, torch.bfloat16: 0.02}
_EXPERTS = 4
_INTERPRETED_CAPABILITY = 8, 6
_BEYOND_FP16 = 2.0**17


def checks(setup: Setup) -> Checks:
    listed: Checks = {}
    for dtype_name, dtype in choose_dtypes(setup).items():
        for name, maker in matrices.TYPES.items():
            listed[f"{name} in {dtype_name}"] = partial(_linear, setup, "triton", maker, dtype)
        if not setup.is_rehearsal:
            for name, maker in matrices.INTEGERS.items():
                listed[f"{name} in {dtype_name}, on humming"] = partial(_linear, setup, "humming", maker, dtype)
        for name, maker in {"16 bits": matrices.dense, **matrices.TYPES}.items():
            listed[f"experts of {name} in {dtype_name}"] = partial(_experts, setup, maker, dtype)
    return listed


def _linear(setup: Setup, family: str, maker: matrices.Maker, dtype: torch.dtype) -> str:
    if family == "humming" and not find_spec("humming"):
        raise NotRun(f"humming is not installed. {INSTALL_HINTS['humming']}")
    # On a GPU, one batch for each size of tile. The outputs are no whole number of tiles.
    outputs, inputs, batches = (16, 256, (2,)) if setup.is_rehearsal else (656, 2048, (1, 13, 29, 300))
    chooser = _chooser(setup, family, dtype)
    matrix, weights = maker(outputs, inputs, setup.device.torch)
    assert isinstance(matrix, Quantized)
    matmul = chooser.build([matrix])
    errors = []
    for tokens in batches:
        x = _inputs(tokens, inputs, dtype)
        errors.append(_row_errors(matmul(x.to(setup.device.torch)), x.float() @ weights.T))
    return _judge(errors, dtype)


def _experts(setup: Setup, maker: matrices.Maker, dtype: torch.dtype) -> str:
    # On a GPU, one token, whose slots are not sorted, and enough for the largest tile.
    outputs, inputs, batches = (16, 256, (1,)) if setup.is_rehearsal else (144, 1024, (1, 150))
    chooser, device = _chooser(setup, "triton", dtype), setup.device.torch
    stack, weights = maker(_EXPERTS * outputs, inputs, device)
    matmul = chooser.build_experts([[stack]], _EXPERTS, None)
    errors = []
    for tokens in batches:
        x = _inputs(tokens, inputs, dtype)
        chosen = torch.rand(tokens, _EXPERTS).topk(2).indices
        routes = Routes(chosen.int().to(device), torch.ones(tokens, 2, device=device))
        of_all = (x.float() @ weights.T).view(tokens, _EXPERTS, outputs)
        expected = of_all[torch.arange(tokens)[:, None], chosen].flatten(0, 1)
        errors.append(_row_errors(matmul(x.to(device), routes), expected))
    return _judge(errors, dtype)


def _chooser(setup: Setup, family: str, dtype: torch.dtype) -> MatmulChooser:
    """With one family, so that no other can stand in."""
    require_triton(setup, dtype)
    torch.manual_seed(0)
    device = setup.device
    keep = WeightBuffers(device.torch, 0).keep
    capability = _INTERPRETED_CAPABILITY if setup.is_rehearsal else device.capability
    return MatmulChooser([family], family, Target(device.torch, dtype, device.processors, capability, keep))


def _inputs(tokens: int, inputs: int, dtype: torch.dtype) -> Tensor:
    x = torch.randn(tokens, inputs)
    if dtype == torch.bfloat16:
        x[-1] *= _BEYOND_FP16  # Gemma has such inputs
    return x.to(dtype)


def _row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """One wrong token must not hide among hundreds of right ones."""
    errors: Tensor = (found.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors


def _judge(errors: list[Tensor], dtype: torch.dtype) -> str:
    return require_below(float(torch.cat(errors).max()), _TOLERANCES[dtype], "a token's result is off")
