"""Compares kernels with their references, on the very calls that a model makes."""

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from batching.ops.batch import Batch
from batching.ops.kernels import REFERENCE_KERNELS, Kernels

_TOLERANCE = 0.03  # far above bf16's rounding, far below any mistake in indexing


class Disagreement(Exception):
    pass


def require_agreement(found: Tensor, expected: Tensor) -> None:
    if not expected.is_floating_point() and expected.dtype != torch.int8:  # an 8-bit cache may round the other way
        if not torch.equal(found, expected):
            raise Disagreement("it disagrees with its reference")
    elif expected.isfinite().all():  # an overflow in the model is no fault of the kernel
        error = float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
        if not error < _TOLERANCE:
            raise Disagreement(f"it differs from its reference by {error:.1%}")


class KernelVerifier:
    """`kernels` act as the references do, and on the side try each candidate once for every form of call.

    Each try runs within `guard`, which is given the kernel's name.
    """

    def __init__(
        self, candidates: Kernels, guard: Callable[[str], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self.examined: set[str] = set()
        self.failures: dict[str, str] = {}
        self._candidates, self._guard = candidates, guard
        self._tried: set[Hashable] = set()
        self.kernels = Kernels(**{field.name: self._examining(field.name) for field in dataclasses.fields(Kernels)})

    def survivors(self) -> Kernels:
        return dataclasses.replace(
            self._candidates, **{name: getattr(REFERENCE_KERNELS, name) for name in self.failures}
        )

    def _examining(self, name: str) -> Callable[..., Any]:
        candidate, reference = getattr(self._candidates, name), getattr(REFERENCE_KERNELS, name)

        def examine(*args: Any) -> Any:
            form = name, _form(args)
            if form in self._tried or name in self.failures or candidate is reference:
                return reference(*args)
            self._tried.add(form)
            copies = [_copy(arg) for arg in args]  # kernels write to their arguments
            expected = reference(*args)
            with self._guard(name):
                try:
                    found = candidate(*copies)
                    for pair in zip(_tensors((found, *copies)), _tensors((expected, *args)), strict=True):
                        require_agreement(*pair)
                except Exception as error:
                    self.failures[name] = f"{type(error).__name__}: {error}"
            self.examined.add(name)
            return expected

        return examine


def _form(value: Any) -> Hashable:
    if isinstance(value, Batch):
        return _form((value.decodes, value.tiles, value.window))
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    return value.shape if isinstance(value, Tensor) else value


def _copy(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_copy, value))
    if isinstance(value, Tensor):  # with its strides, which a kernel is compiled for
        return value.new_empty_strided(value.shape, value.stride()).copy_(value)
    return value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []
