"""Triton's decorator, typed."""

from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any]) -> Any:
    """Parameters annotated `int` never select another compiled variant, so no batch size compiles mid-request."""
    varying = [name for name, annotation in function.__annotations__.items() if annotation is int]
    return triton.jit(function, do_not_specialize=varying)
