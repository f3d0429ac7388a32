"""Which dtypes Triton's kernels are checked in: on the GPU or, in a rehearsal, in Triton's interpreter."""

import os
from importlib.util import find_spec

import torch

from batching.report.checks import CheckFailed, CheckSkipped, Setup


def choose_dtypes(setup: Setup) -> dict[str, torch.dtype]:
    """Those to check, by name. Call it before Triton is imported."""
    if not setup.is_rehearsal:
        return {"fp16": torch.float16, "bf16": torch.bfloat16}
    os.environ["TRITON_INTERPRET"] = "1"
    return {"fp16": torch.float16}  # the interpreter cannot multiply bf16


def require_triton(setup: Setup, dtype: torch.dtype) -> None:
    if not find_spec("triton"):
        error_class = CheckSkipped if setup.is_rehearsal else CheckFailed
        raise error_class("Triton is not installed")
    require_dtype(setup, dtype)


def require_dtype(setup: Setup, dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16 and setup.device.capability < (8, 0):
        raise CheckSkipped("this GPU has no bf16")
