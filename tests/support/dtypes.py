"""Runs a kernel's test in both 16-bit types."""

from importlib.util import find_spec

import torch


def compiles_kernels():
    if not find_spec("triton"):
        return False
    from triton import knobs

    return not knobs.runtime.interpret


def roundings(count, dtype):
    """A relative error."""
    return count * torch.finfo(dtype).eps
