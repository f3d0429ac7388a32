"""Runs a kernel's test in both 16-bit types."""

from importlib.util import find_spec

import pytest
import torch


def _compiles_kernels():
    if not find_spec("triton"):
        return False
    from triton import knobs

    return not knobs.runtime.interpret


# Triton's interpreter gives garbage in bfloat16.
@pytest.fixture(params=["float16", "bfloat16"] if _compiles_kernels() else ["float16"])
def dtype(request):
    return getattr(torch, request.param)


def roundings(count, dtype):
    """A relative error."""
    return count * torch.finfo(dtype).eps
