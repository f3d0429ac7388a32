"""The weights of a split model: a native model on each device, with some of the layers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from batching.distributed.pipeline.runner import PipelineParallelRunner
from batching.runtime.device import Device
from batching.runtime.native import NativeModel
from batching.types.backend import LoadContext, T
from batching.types.memory import Capacity, DeviceShare

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Redirected:
    context: LoadContext
    device: Device

    def on_device(self, job: Callable[[], T]) -> T:
        return self.context.on_device(self.device.current()(job))

    def report(self, stage: str, done: int, total: int) -> None:
        self.context.report(stage, done, total)


class PipelineParallelModel:
    def __init__(self, name: str, parts: Sequence[NativeModel], planned: Sequence[DeviceShare]) -> None:
        self._name, self._parts, self._planned, self._has_run = name, parts, planned, False
        self.costs, self.cache_root = parts[0].costs, sha256(b"".join(part.cache_root for part in parts)).digest()

    @property
    def shares(self) -> list[DeviceShare]:
        pairs = zip(self._planned, self._parts, strict=True)
        return [share._replace(weight_bytes=part.weight_bytes) for share, part in pairs]

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for part in self._parts)

    @property
    def sleep_obstacle(self) -> str | None:
        return next((part.sleep_obstacle for part in self._parts if part.sleep_obstacle), None)

    @property
    def has_host_copy(self) -> bool:
        return any(part.has_host_copy for part in self._parts)

    def load(self, context: LoadContext) -> None:
        counts = {part.device: len(share.layers) for share, part in zip(self._planned, self._parts, strict=True)}
        log.info("%s is split by layers: %s.", self._name, ", ".join(f"{n} on {at.name}" for at, n in counts.items()))
        if on_cpu := sum(count for device, count in counts.items() if not device.tuned):
            log.warning(
                "SLOW PATH: the CPU runs %d of the %d layers of %s, as the GPUs are too small for it. Fewer bits, or "
                "a lower --max-seq-len, may make it fit. --device cuda refuses such a model instead.",
                *(on_cpu, sum(counts.values()), self._name),
            )
        for part in self._parts:
            part.load(_Redirected(context, part.device))

    def start(self, capacity: Capacity) -> PipelineParallelRunner:
        runner = PipelineParallelRunner(self._parts, capacity)
        if runner.stage.pads_batches and not self._has_run:  # a wake cannot spare the time
            runner.warm_up()
        self._has_run = True
        return runner

    def sleep(self) -> None:
        self._each(NativeModel.sleep)

    def wake(self) -> None:
        self._each(NativeModel.wake)

    def drop_host_copy(self) -> None:
        self._each(NativeModel.drop_host_copy)

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _each(self, move: Callable[[NativeModel], None]) -> None:
        for part in self._parts:
            with part.device.current():
                move(part)
