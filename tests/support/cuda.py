"""A stand-in for the parts of torch.cuda that `GPU` calls, with the refusals and the leftovers of the real ones.

It follows `torch/cuda/*.py`, and `CUDAGraph.cpp` as of the releases whose failed `capture_end` cleans up nothing. Each
call must also fit the signature in the installed torch. Tensors for a GPU are made on the CPU.
"""

import inspect
import weakref
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

TOTAL_BYTES = 24 << 30
_FUNCTIONS = (
    *("is_available", "device_count", "get_device_properties", "set_device", "device", "set_stream", "synchronize"),
    *("empty_cache", "mem_get_info", "memory_reserved", "graph_pool_handle", "cudart", "_sleep", "current_stream"),
)


class StandInCuda(TorchFunctionMode):
    """Two GPUs. Enter it, after `install`, on the thread that makes tensors."""

    def __init__(self):
        super().__init__()
        self.current, self.streams = 0, {0: None, 1: None}  # None is the default stream
        self.calls, self.clock_ms = [], 0.0
        self.capturing, self.is_spoiled, self.generator_is_capturing = None, False, False
        self.serving = set()  # the pools that the allocator asks first
        self.pools = {}  # the living graphs of each
        self.registered, self.can_register, self.last_error = {}, True, None
        self._numbers = count(1)

    def install(self, monkeypatch):
        for name in _FUNCTIONS:
            monkeypatch.setattr(torch.cuda, name, _fitting(getattr(torch.cuda, name), getattr(self, name)))
        for name, kind in (("Stream", Stream), ("Event", Event), ("CUDAGraph", Graph)):
            monkeypatch.setattr(torch.cuda, name, _fitting(getattr(torch.cuda, name), kind, self))
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_allocating, raising=False)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.pin_memory:
            self.calls.append("pin_memory")
            return args[0].clone()
        if getattr(kwargs.get("device"), "type", None) == "cuda":
            kwargs["device"], error, self.last_error = "cpu", self.last_error, None
            if error:
                raise RuntimeError(error)
            if function is torch.randn and self.generator_is_capturing and not self.capturing:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return function(*args, **kwargs)

    def forbidden_in_capture(self, name):
        self.calls.append(name)
        if self.capturing:
            self.is_spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def get_device_properties(self, device):
        sizes = {"total_memory": TOTAL_BYTES, "L2_cache_size": 1 << 10, "multi_processor_count": 82}
        return SimpleNamespace(name="NVIDIA GeForce RTX 3090", major=8, minor=6, **sizes)

    def set_device(self, device):
        self.current = device.index

    @contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        try:
            yield
        finally:
            self.current = before

    def set_stream(self, stream):
        self.current, self.streams[stream.index] = stream.index, stream

    def current_stream(self, device):
        return self.streams[device.index]

    def synchronize(self, device):
        self.forbidden_in_capture(f"synchronize {device.index}")

    def empty_cache(self):
        assert not self.serving, "captures_underway.empty() INTERNAL ASSERT FAILED"
        self.calls.append("empty_cache")

    def mem_get_info(self, device):
        return 20 << 30, TOTAL_BYTES

    def memory_reserved(self, device):
        return 3 << 30

    def graph_pool_handle(self):
        return 0, next(self._numbers)

    def end_allocating(self, device, pool):
        if pool not in self.serving:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.serving.remove(pool)

    def _sleep(self, cycles):
        self.clock_ms += cycles / 2e6

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop)

    def _register(self, address, size, flags):
        if not self.can_register:
            self.last_error = "CUDA error: out of memory"  # the next launch finds it
            return 2
        self.registered[address] = size
        return 0


class Stream:
    def __init__(self, cuda, device, priority=0):
        self._cuda, self.index, self.priority, self.cuda_stream = cuda, device.index, priority, id(self)

    def wait_stream(self, stream):
        self._cuda.calls.append((self, "waits for", stream))


class Event:
    def __init__(self, cuda, enable_timing=False):
        self._cuda, self._is_timed, self.at_ms, self.is_done = cuda, enable_timing, None, False

    def record(self):
        self.at_ms = self._cuda.clock_ms

    def synchronize(self):
        self._cuda.forbidden_in_capture("wait for an event")
        self.is_done = True

    def elapsed_time(self, end_event):
        if not (self._is_timed and end_event.is_done):
            raise RuntimeError("Both events must be timed, and completed before calculating elapsed time.")
        return end_event.at_ms - self.at_ms


class Graph:
    def __init__(self, cuda):
        self._cuda, self._has_ended = cuda, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = self._cuda
        assert capture_error_mode == "thread_local", "other threads would spoil it"
        if cuda.streams[cuda.current] is None:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or cuda.graph_pool_handle()
        if self._pool in cuda.serving:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        if self._pool in cuda.pools and not cuda.pools[self._pool]:
            raise RuntimeError("it->second->use_count > 0 INTERNAL ASSERT FAILED")
        cuda.pools.setdefault(self._pool, weakref.WeakSet()).add(self)
        cuda.serving.add(self._pool)
        cuda.capturing, cuda.is_spoiled, cuda.generator_is_capturing = self, False, True

    def capture_end(self):
        cuda = self._cuda
        cuda.capturing = None
        if cuda.is_spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        cuda.serving.remove(self._pool)
        cuda.generator_is_capturing, self._has_ended = False, True

    def replay(self):
        if not self._has_ended:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._cuda.calls.append("replay")

    def __del__(self):
        self._cuda.calls.append("destroy a graph")
        self._cuda.is_spoiled |= self._cuda.capturing is not None


def _fitting(real, stand_in, *first):
    signature = inspect.signature(real)

    def call(*given, **named):
        signature.bind(*given, **named)
        return stand_in(*first, *given, **named)

    return call
