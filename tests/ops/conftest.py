import pytest
import torch

from batching.ops.cpu import library
from batching.ops.cpu.layers import cpu_kernels

BEST = library.instruction_flags()


@pytest.fixture(params=dict.fromkeys([BEST, tuple(flag for flag in BEST if "vnni" not in flag), ()]), ids=" ".join)
def c_kernels(request, monkeypatch):
    """With each instruction set that this processor has."""
    monkeypatch.setattr(library, "instruction_flags", lambda: request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    return cpu_kernels()
