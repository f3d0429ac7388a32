"""Calls into the C library, at once or from a recording. A recording is a CPU's graph: it spares a step its Python."""

import ctypes
import mmap
import struct
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from batching.ops.cpu.library import entry
from batching.ops.cpu.pages import ask_for_huge_pages

aten = torch.ops.aten

_MOST_HELD_BYTES = 8 << 20  # of torch's results, for which a recording has no shared room
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_FAILURES = {
    1: (MemoryError, "A kernel found no memory for its input."),
    2: (IndexError, "A kernel was given a token or an expert that does not exist."),
}


class _Unrecordable(Exception):
    pass


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):  # the dispatcher does not see these
            raise _Unrecordable
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: list[mmap.mmap]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Any] = []  # a kernel with its job, or a function that repeats one of torch's operations
        self.pool, self.free, self._held_bytes = pool, list(pool), 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        again = partial(op, *args, **kwargs or {})
        gathers = op is aten.index.Tensor and all(each is None or each.dtype != torch.bool for each in args[1])
        if (_UNREPEATABLE.intersection(op.tags) and not gathers) or op is aten.lift_fresh.default:
            raise _Unrecordable
        if op._schema.is_mutable:
            self.steps.append(again)
            return again.keywords.get("out", args[0])
        result = again()
        if not op.is_view:
            self._held_bytes += result.nbytes if isinstance(result, Tensor) else _MOST_HELD_BYTES
            if self._held_bytes >= _MOST_HELD_BYTES:
                raise _Unrecordable
            self.steps.append(lambda: result.copy_(again()))
        return result


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def function(name: str, integers: int, floats: int = 0) -> Callable[..., None]:
    """Each takes a struct: a count of threads, integers or addresses, and doubles. ctypes is slow at many arguments."""
    kernel, pack, threads = entry(name), struct.Struct(f"{1 + integers}q{floats}d").pack, torch.get_num_threads()

    def call(*fields: float) -> None:
        if recorder := _recorder.get():
            recorder.steps.append((kernel, pack(threads, *fields)))
        elif failure := kernel(pack(threads, *fields)):
            error, message = _FAILURES[failure]
            raise error(message)

    return call


def symbol_address(name: str) -> int:
    return ctypes.cast(entry(name), ctypes.c_void_p).value or 0


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def room(*shape: int) -> Tensor:
    """For a kernel's result. In a recording, a later kernel gets the same memory once this tensor is dropped."""
    if not (recorder := _recorder.get()):
        return ask_for_huge_pages(torch.empty(*shape, dtype=torch.float32))
    size = 4 << prod(shape).bit_length()
    if not (block := next((each for each in recorder.free if len(each) == size), None)):
        recorder.pool.append(block := mmap.mmap(-1, size))
        recorder.free.append(block)
    recorder.free.remove(block)
    weakref.finalize(lease := memoryview(block), recorder.free.append, block)
    return torch.frombuffer(lease, dtype=torch.float32, count=prod(shape)).view(shape)


def record(body: Callable[[], None], pool: list[mmap.mmap]) -> Callable[[], None] | None:
    """Without running `body`; None if it reads a tensor on the host. Recordings that never overlap can share a pool."""
    token = _recorder.set(recorder := _Recorder(pool))
    try:
        with _NoHostReads(), recorder:
            body()
    except _Unrecordable:
        return None
    finally:
        _recorder.reset(token)
    steps, run_calls, alive = list[Callable[[], object]](), function("run_calls", 2), list[object]([recorder])
    for in_torch, adjacent in groupby(recorder.steps, callable):
        if in_torch:
            steps += adjacent
        else:
            alive.append(
                calls := np.array([[ctypes.cast(x, ctypes.c_void_p).value for x in step] for step in adjacent])
            )
            steps.append(partial(run_calls, calls.ctypes.data, len(calls)))

    def replay(alive: object = alive) -> None:
        for step in steps:
            step()

    return replay
