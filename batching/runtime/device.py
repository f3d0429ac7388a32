"""What differs between a CPU and a GPU. Everything above this file is the same code on both."""

import ctypes
import gc
import logging
import mmap
import statistics
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from batching.memory.devices import choose_devices
from batching.memory.ledger import CPU_DEFAULTS, GIB, GPU_DEFAULTS, gpu_budget, headroom
from batching.ops.cpu.calls import NativeCall, record
from batching.runtime.tuning_cache import gpu_cache_folder
from batching.settings import ServerSettings

log = logging.getLogger(__name__)

Replay = Callable[[], None]

# Graphs whose capture failed are never freed, as the allocator of pinned memory may still refer to them.
_failed_graphs: list[Any] = []

_TIMED_RUNS = 5
_HEAD_START_CYCLES = 1_000_000  # about half a millisecond


class Device:
    """A Device is where a model runs. This class is the CPU, and GPU overrides what differs."""

    is_gpu = False  # Triton kernels, padded steps, and steps that finish after their launch
    captures_ahead = False  # whether graphs are captured for steps that have not come yet
    defaults = CPU_DEFAULTS
    limit_bytes = 1 << 60
    worker_bytes = 0  # what a tensor-parallel worker holds of a GPU, which counts towards the limit
    cache_folder: Path | None = None  # of a real GPU's launch shapes and kernel faults

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name = "the CPU"
        self.label = "cpu"
        self.total_bytes = int(psutil.virtual_memory().total)
        self.processors = torch.get_num_threads()
        self.capability = 0, 0
        self.launches = {"graph": 0, "eager": 0}
        self.graphs = weakref.WeakKeyDictionary[object, dict[Hashable, Replay | None]]()  # by owner
        self.graph_drops = 0
        self._recording_pool: list[mmap.mmap] = []

    def enter_thread(self) -> None:
        torch.set_grad_enabled(False)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Launches, captures and events go to the first device, unless they are made within this."""
        yield

    def free_bytes(self, grants: Mapping[str, int]) -> int:
        """A cache takes no memory until it is written, and sleeping models can be dropped."""
        asleep = grants.get("asleep", 0)
        held = sum(grants.values()) - asleep
        maybe_unwritten = held - grants.get("weights", 0)
        available = int(psutil.virtual_memory().available) + asleep - maybe_unwritten
        return min(available, self.limit_bytes - held)

    def synchronize(self) -> None:
        """Wait for all that has been launched. Raises RuntimeError if a kernel has faulted, then and ever after."""

    def release_memory(self) -> None:
        pass

    def stage(self, array: NDArray[Any]) -> Tensor:
        """A tensor that can be copied to the device without waiting for it."""
        return torch.from_numpy(array)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """A new tensor on the device. The host does not wait for the copy."""
        return self.stage(array).to(self.torch, non_blocking=True)

    def pin(self, tensor: Tensor) -> Tensor:
        """A copy in host memory that kernels can read and that copies quickly. Raises if there is no such memory."""
        return tensor.clone()

    def empty_words(self, *shape: int) -> Tensor:
        """A large int32 tensor on the device."""
        return torch.empty(shape, dtype=torch.int32, device=self.torch)

    def in_background(self, job: Callable[[], None]) -> Callable[[], None]:
        """What `job` launches runs after all earlier launches, and beside the later ones.

        The result makes further launches wait for it. It must be called within the same step.
        """
        job()
        return lambda: None

    def call_on_host(self, call: NativeCall) -> None:
        """Has the CPU make this call in its turn among the launches, in a graph too."""
        call.function(call.argument)

    def fetch(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which may be read once a later event has been waited for."""
        return tensor.clone()

    def record_event(self) -> Any:
        """Record an event, which happens once all that has been launched is done."""
        return time.perf_counter()

    def wait_between(self, first: Any, last: Any) -> float:
        """Wait for the last event, and return the seconds since the first."""
        return float(last - first)

    def time(self, job: Callable[[], object]) -> float:
        """The median of the seconds that the device spends on `job`."""
        events = []
        for _ in range(_TIMED_RUNS):
            self._before_timed_run()
            start = self.record_event()
            job()
            events.append((start, self.record_event()))
        return statistics.median(self.wait_between(*pair) for pair in events)

    def _before_timed_run(self) -> None:
        pass

    def capture(self, body: Callable[[], None]) -> Replay | None:
        """Record `body` without running it. None if it must always run itself."""
        return record(body, self._recording_pool)

    def drop_graphs(self) -> None:
        """Those of all models: a graph that dies frees the cuBLAS workspace that the others use."""
        for captured in self.graphs.values():
            captured.clear()
        self._recording_pool = []
        self.graph_drops += 1


class GPU(Device):
    """A GPU is an NVIDIA device, with one CUDA stream for its steps and one memory pool for all graphs."""

    is_gpu = captures_ahead = True
    defaults = GPU_DEFAULTS
    in_use = weakref.WeakSet["GPU"]()  # the GPUs that have been current; CUDA takes no memory on the others

    def __init__(self, index: int) -> None:
        super().__init__()
        properties = torch.cuda.get_device_properties(index)
        self.torch = torch.device("cuda", index)
        self.name = f"{self.torch} ({properties.name}, {properties.total_memory / GIB:.0f} GiB)"
        self.label = f"gpu{index}"
        self.total_bytes = properties.total_memory
        self.processors = properties.multi_processor_count
        self.capability = properties.major, properties.minor
        self.cache_folder = gpu_cache_folder(properties.name)
        self._l2_bytes: int = properties.L2_cache_size
        self.stream: Any = None
        self._background_stream: Any = None
        self._graph_pool: Any = None
        # Only `drop_graphs` may destroy one, however its owner ends: it takes along what the other graphs use.
        self._living_graphs: list[Any] = []

    def enter_thread(self) -> None:
        super().enter_thread()
        self._make_current()

    def _make_current(self) -> None:
        torch.cuda.set_device(self.torch)
        # Not the default stream, which cannot be captured. With one stream for all, an eager step warms up its capture.
        self.stream = self.stream or torch.cuda.Stream(self.torch)
        torch.cuda.set_stream(self.stream)
        self.in_use.add(self)

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self.torch):
            self._make_current()
            yield

    def free_bytes(self, grants: Mapping[str, int]) -> int:
        torch.cuda.empty_cache()  # so the workspace of eager steps looks free
        free, total = torch.cuda.mem_get_info(self.torch)
        limited = gpu_budget(self.limit_bytes, torch.cuda.memory_reserved(self.torch) + self.worker_bytes)
        granted_but_free = grants.get("workspace", 0) // 2 + grants.get("training", 0)
        return min(free - headroom(total), limited) - granted_but_free

    def drop_graphs(self) -> None:
        gpus = {self, *self.in_use}  # torch may free the workspaces of all GPUs at once
        for gpu in gpus:
            gpu.synchronize()
        for gpu in gpus:
            Device.drop_graphs(gpu)
            gpu._living_graphs.clear()
            gpu._graph_pool = None  # a pool dies with its last graph

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def release_memory(self) -> None:
        for gpu in {self, *self.in_use}:
            gpu.synchronize()
        torch.cuda.empty_cache()

    def stage(self, array: NDArray[Any]) -> Tensor:
        # torch recycles pinned blocks once their copies are done, which makes this a small ring of buffers.
        return torch.from_numpy(array).pin_memory()

    def pin(self, tensor: Tensor) -> Tensor:
        # Not pin_memory(), which rounds up to a power of two and keeps what is freed.
        pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
        array = np.frombuffer(pages, np.uint8)
        if status := int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0)):
            with suppress(RuntimeError):  # the next launch reports the error once more
                torch.ones(1, device=self.torch)
            raise RuntimeError(f"CUDA error {status}")
        weakref.finalize(array, _unpin, array.ctypes.data, pages).atexit = False
        return torch.from_numpy(array).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def in_background(self, job: Callable[[], None]) -> Callable[[], None]:
        # Of a high priority, or its kernels would wait behind the blocks of a large matmul.
        background = self._background_stream = self._background_stream or torch.cuda.Stream(self.torch, priority=-1)
        background.wait_stream(self.stream)
        torch.cuda.set_stream(background)
        try:
            job()
        finally:
            torch.cuda.set_stream(self.stream)
        return lambda: self.stream.wait_stream(background)

    def call_on_host(self, call: NativeCall) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream(self.torch).cuda_stream)
        if status := _cuda_driver().cuLaunchHostFunc(stream, call.function, call.argument):
            raise RuntimeError(f"CUDA error {status} from cuLaunchHostFunc")

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait_between(self, first: Any, last: Any) -> float:
        last.synchronize()
        return float(first.elapsed_time(last)) / 1000

    def _before_timed_run(self) -> None:
        # In a real step, other layers' weights have passed through the L2 cache since.
        torch.empty(self._l2_bytes // 2, dtype=torch.float32, device=self.torch).sum()
        # The host queues the job meanwhile, so that Python's time is not counted.
        torch.cuda._sleep(_HEAD_START_CYCLES)

    def capture(self, body: Callable[[], None]) -> Replay:
        # Graphs never run at once and leave no result in their pool, so they all share one.
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        self._living_graphs.append(graph)
        with _gc_paused():
            # Not torch.cuda.graph(), which would wait for the step in flight and empty the allocator's cache.
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                body()
            except BaseException:
                with suppress(RuntimeError):  # a spoiled capture fails again here, and would hide the cause
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        return graph.replay

    def _end_capture(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 stops halfway. The allocator goes on serving the graph's pool, and asks the graph when to.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.torch.index, self._graph_pool)
            _failed_graphs.append(graph)
            self._graph_pool = None
            self._reset_generator()
            raise

    def _reset_generator(self) -> None:
        """CUDA's random generator refuses every eager draw until some capture has ended well."""
        graph = torch.cuda.CUDAGraph()
        scratch = torch.empty(1, device=self.torch)
        self._living_graphs.append(graph)
        graph.capture_begin(capture_error_mode="thread_local")
        scratch.zero_()  # torch warns of an empty graph
        graph.capture_end()


@contextmanager
def _gc_paused() -> Iterator[None]:
    """What it frees may call CUDA, as a graph or pinned memory does, which spoils a capture on the same thread."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _cuda_driver() -> ctypes.CDLL:
    """torch has no binding for host functions."""
    return ctypes.CDLL("libcuda.so.1")


def _unpin(address: int, pages: mmap.mmap) -> None:
    """`pages` stay mapped until this is done."""
    torch.cuda.cudart().cudaHostUnregister(address)


def open_device(name: str | None, limit_gib: float | None = None) -> Device:
    return open_devices(ServerSettings(device=name, memory_limit=limit_gib))[0]


def open_devices(settings: ServerSettings) -> list[Device]:
    gpus = torch.cuda.device_count() if settings.device != "cpu" and torch.cuda.is_available() else 0
    devices = []
    for gpu, limit_gib, note in choose_devices(settings, gpus, "torch finds"):
        device = Device() if gpu is None else GPU(gpu)
        device.name += note
        if limit_gib:
            device.limit_bytes = int(limit_gib * GIB)
        devices.append(device)
    why = "" if settings.device or gpus else ", as torch finds no CUDA GPU (`--check` says why)"
    log.info("Using %s%s.", devices[0].name, why)
    if devices[1:]:
        log.info("A model that is too big for it goes on to %s.", " and ".join(each.name for each in devices[1:]))
    return devices
