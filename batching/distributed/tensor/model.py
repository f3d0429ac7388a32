"""The engine's view of a model that runs in workers."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from batching.distributed.tensor.placement import ranks_devices, ranks_shares
from batching.distributed.tensor.shard import Shard
from batching.distributed.tensor.weights import narrowed
from batching.distributed.tensor.workers import Workers
from batching.errors import ModelError
from batching.registry.support import parallel_obstacle
from batching.runtime.device import GPU, Device
from batching.runtime.load_plan import LoadPlan, choose_dtype
from batching.runtime.native import NativeModel
from batching.types.backend import LoadContext
from batching.types.memory import Capacity, DeviceShare
from batching.types.step import StepPlan, StepResult

log = logging.getLogger(__name__)

_BESIDE_TORCH_BYTES = 768 << 20  # an estimate of a worker's CUDA context and NCCL's buffers


class TensorParallelModel:
    has_host_copy = False

    def __init__(self, load_plan: LoadPlan, devices: Sequence[Device], eager: bool, room_bytes: int) -> None:
        if sys.platform != "linux":
            raise ModelError("--tensor-parallel needs Linux.")
        model, ranks = load_plan.model, load_plan.model.weights.settings.tensor_parallel
        places = ranks_devices(ranks, sum(device.tuned for device in devices))
        self._devices = [devices[place] for place in places]
        oldest = min(self._devices, key=lambda device: device.capability)
        dtype = choose_dtype(model, oldest, prefers_float16=load_plan.dtype == torch.float16)
        one = NativeModel(narrowed(replace(load_plan, dtype=dtype), Shard(load_plan.config, ranks)), devices[0], eager)
        self._share = partial(ranks_shares, places, range(len(load_plan.config.layers)), one.costs)
        self.shares: Sequence[DeviceShare] = self._share([one.weight_bytes] * ranks)
        self.weight_bytes, self.costs = one.weight_bytes * ranks, self.shares[0].costs
        self.cache_root = one.cache_root + b"%d ranks" % ranks  # a saved page holds each rank's part in turn
        self.sleep_obstacle = parallel_obstacle(model.weights.settings, "sleep")
        self._name, self._eager = model.name, eager
        self._order = model, list(map(_maker, self._devices)), room_bytes, dtype
        self._workers: Workers | None = None

    def load(self, context: LoadContext) -> None:
        ranks = len(self._devices)
        self._workers = workers = Workers(ranks, max(1, torch.get_num_threads() // ranks))
        pids = ", ".join(str(process.pid) for process in workers.processes)
        log.info("%s runs in processes %s, without sleep, adapters or fine-tuning.", self._name, pids)
        sizes, capturable = zip(*workers.ask("load", *self._order, report=context.report), strict=True)
        workers.ask("join", all(capturable) and not self._eager)  # all must pad their steps alike
        self.shares, self.weight_bytes = self._share(sizes), sum(sizes)
        _account(workers, self._devices)

    def start(self, capacity: Capacity) -> "TensorParallelRunner":
        assert self._workers
        return TensorParallelRunner(self._workers, capacity, self._devices)

    def close(self) -> None:
        if self._workers:
            self._workers.close()
            for device in self._devices:
                device.worker_bytes = 0

    def sleep(self) -> None:
        raise ModelError(self.sleep_obstacle)

    wake = drop_host_copy = sleep


class TensorParallelRunner:
    def __init__(self, workers: Workers, capacity: Capacity, devices: Sequence[Device]) -> None:
        self.capacity, self.asynchronous = capacity, devices[0].tuned
        self.slot_bytes = [sum(sizes) for sizes in zip(*workers.ask("start", capacity), strict=True)]
        self._workers, self._devices = workers, devices
        _account(workers, devices)

    def forward(self, plan: StepPlan) -> None:
        self._workers.tell("step", plan)

    def sample(self, plan: StepPlan) -> None:
        """The workers go on to that by themselves."""

    def collect(self) -> StepResult:
        answer: tuple[StepResult, dict[str, int]] = self._workers.ask("collect")[0]
        result, launches = answer
        for kind, count in launches.items():
            self._devices[0].launches[kind] += count
        return result

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        return list(map(b"".join, zip(*self._workers.ask("save", kind, slots), strict=True)))

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        self._workers.ask("restore", kind, slots, contents)

    def close(self) -> None:
        with suppress(ModelError):  # dead workers hold no memory
            self._workers.ask("stop")
            _account(self._workers, self._devices)


def _account(workers: Workers, devices: Sequence[Device]) -> None:
    for device, size in zip(devices, workers.ask("reserved_bytes"), strict=True):
        device.worker_bytes = size + _BESIDE_TORCH_BYTES


def _maker(device: Device) -> Callable[[], Device]:
    """Of the same device, in another process."""
    return partial(GPU, device.torch.index) if isinstance(device, GPU) else type(device)
