import pytest
import torch

from batching.ops.cpu import library
from batching.ops.cpu.layers import cpu_kernels
from tests.support.dtypes import compiles_kernels

BEST = library.instruction_flags()


@pytest.fixture(params=dict.fromkeys([BEST, tuple(flag for flag in BEST if "vnni" not in flag), ()]), ids=" ".join)
def c_kernels(request, monkeypatch):
    """With each instruction set that this processor has."""
    monkeypatch.setattr(library, "instruction_flags", lambda: request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    return cpu_kernels()


# Triton's interpreter gives garbage in bfloat16.
@pytest.fixture(params=["float16", "bfloat16"] if compiles_kernels() else ["float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def noise(dtype):
    return lambda *shape: torch.randn(shape, dtype=dtype)
