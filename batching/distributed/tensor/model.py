"""The main process's side of a tensor-parallel model: its Model and its Runner."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from batching.distributed.tensor.placement import ranks_devices, ranks_shares
from batching.distributed.tensor.shard import Shard
from batching.distributed.tensor.weights import shard_load_plan
from batching.distributed.tensor.worker_pool import WorkerPool
from batching.errors import ModelError
from batching.registry.support import tensor_parallel_obstacle
from batching.runtime.device import GPU, Device
from batching.runtime.load_plan import LoadPlan, choose_dtype
from batching.runtime.native_model import NativeModel
from batching.types.backend import LoadContext
from batching.types.memory import Capacity, DeviceShare
from batching.types.step import StepPlan, StepResult

log = logging.getLogger(__name__)

_WORKER_OVERHEAD_BYTES = 768 << 20  # an estimate of a worker's CUDA context and NCCL's buffers


class TensorParallelModel:
    """A TensorParallelModel stands for a model whose shards are in worker processes, one for each rank."""

    has_host_copy = False

    def __init__(self, load_plan: LoadPlan, devices: Sequence[Device], eager: bool, room_bytes: int) -> None:
        if sys.platform != "linux":
            raise ModelError("--tensor-parallel needs Linux.")
        model = load_plan.model
        ranks = model.weights.settings.tensor_parallel
        device_indices = ranks_devices(ranks, sum(device.is_gpu for device in devices))
        self._model = model
        self._devices = [devices[index] for index in device_indices]
        self._eager = eager
        self._room_bytes = room_bytes
        self._workers: WorkerPool | None = None
        oldest = min(self._devices, key=lambda device: device.capability)
        self._dtype = choose_dtype(model, oldest, prefers_float16=load_plan.dtype == torch.float16)

        # This one is never loaded. It gives the estimates for a rank.
        shard_plan = shard_load_plan(replace(load_plan, dtype=self._dtype), Shard(load_plan.config, ranks))
        shard = NativeModel(shard_plan, devices[0], eager)
        self._shares_for = partial(ranks_shares, device_indices, range(len(load_plan.config.layers)), shard.costs)
        self.shares: Sequence[DeviceShare] = self._shares_for([shard.weight_bytes] * ranks)
        self.weight_bytes = shard.weight_bytes * ranks
        self.costs = self.shares[0].costs
        self.cache_root = shard.cache_root + b"%d ranks" % ranks  # a saved page holds each rank's part in turn
        self.sleep_obstacle = tensor_parallel_obstacle(model.weights.settings, "sleep")

    def load(self, context: LoadContext) -> None:
        ranks = len(self._devices)
        self._workers = workers = WorkerPool(ranks, max(1, torch.get_num_threads() // ranks))
        pids = ", ".join(str(process.pid) for process in workers.processes)
        log.info("%s runs in processes %s, without sleep, adapters or fine-tuning.", self._model.name, pids)
        factories = [_device_factory(device) for device in self._devices]
        loaded = workers.collective_rpc(
            "load", self._model, factories, self._room_bytes, self._dtype, report=context.report
        )
        sizes, capturable = zip(*loaded, strict=True)
        workers.collective_rpc("join", all(capturable) and not self._eager)  # all must pad their steps alike
        self.shares = self._shares_for(sizes)
        self.weight_bytes = sum(sizes)
        _record_worker_memory(workers, self._devices)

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
    """A TensorParallelRunner sends each step to the workers, each of which has a DecoderRunner with its Sampler."""

    def __init__(self, workers: WorkerPool, capacity: Capacity, devices: Sequence[Device]) -> None:
        self.capacity = capacity
        self.asynchronous = devices[0].is_gpu
        self._workers = workers
        self._devices = devices
        slot_bytes_by_rank = workers.collective_rpc("start", capacity)
        self.slot_bytes = [sum(sizes) for sizes in zip(*slot_bytes_by_rank, strict=True)]
        _record_worker_memory(workers, devices)

    def forward(self, plan: StepPlan) -> None:
        self._workers.broadcast("step", plan)

    def sample(self, plan: StepPlan) -> None:
        """The workers go on to that by themselves."""

    def collect(self) -> StepResult:
        answer: tuple[StepResult, dict[str, int]] = self._workers.collective_rpc("collect")[0]
        result, launches = answer
        for kind, count in launches.items():
            self._devices[0].launches[kind] += count
        return result

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        contents_by_rank = self._workers.collective_rpc("save", kind, slots)
        return [b"".join(parts) for parts in zip(*contents_by_rank, strict=True)]

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        self._workers.collective_rpc("restore", kind, slots, contents)

    def close(self) -> None:
        with suppress(ModelError):  # dead workers hold no memory
            self._workers.collective_rpc("stop")
            _record_worker_memory(self._workers, self._devices)


def _record_worker_memory(workers: WorkerPool, devices: Sequence[Device]) -> None:
    for device, size in zip(devices, workers.collective_rpc("reserved_bytes"), strict=True):
        device.worker_bytes = size + _WORKER_OVERHEAD_BYTES


def _device_factory(device: Device) -> Callable[[], Device]:
    """Makes the same device in another process."""
    return partial(GPU, device.torch.index) if isinstance(device, GPU) else type(device)
