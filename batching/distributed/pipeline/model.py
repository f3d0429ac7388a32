"""The weights of a pipeline-parallel model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from batching.distributed.pipeline.runner import PipelineParallelRunner
from batching.runtime.device import Device
from batching.runtime.native_model import NativeModel
from batching.types.backend import LoadContext, T
from batching.types.memory import Capacity, DeviceShare, ExpertCounts, MemoryCosts

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _DeviceLoadContext:
    """A DeviceLoadContext runs a load's jobs with one device current."""

    context: LoadContext
    device: Device

    def on_device(self, job: Callable[[], T]) -> T:
        return self.context.on_device(self.device.current()(job))

    def report(self, stage: str, done: int, total: int) -> None:
        self.context.report(stage, done, total)


class PipelineParallelModel:
    """A PipelineParallelModel is split by layers. Each of its devices has a NativeModel with some of them."""

    def __init__(self, name: str, stages: Sequence[NativeModel], planned: Sequence[DeviceShare]) -> None:
        self.stages = stages
        self.cache_root = sha256(b"".join(stage.cache_root for stage in stages)).digest()
        self._name = name
        self._planned = planned
        self._has_started = False

    @property
    def shares(self) -> list[DeviceShare]:
        pairs = zip(self._planned, self.stages, strict=True)
        return [share._replace(weight_bytes=stage.weight_bytes, costs=stage.costs) for share, stage in pairs]

    @property
    def costs(self) -> MemoryCosts:
        return self.stages[0].costs

    @property
    def expert_counts(self) -> ExpertCounts:
        by_stage = [stage.expert_counts for stage in self.stages]
        return ExpertCounts(*map(sum, zip(*by_stage, strict=True)))

    @property
    def weight_bytes(self) -> int:
        return sum(stage.weight_bytes for stage in self.stages)

    @property
    def sleep_obstacle(self) -> str | None:
        return next((stage.sleep_obstacle for stage in self.stages if stage.sleep_obstacle), None)

    @property
    def has_host_copy(self) -> bool:
        return any(stage.has_host_copy for stage in self.stages)

    def load(self, context: LoadContext) -> None:
        counts = {stage.device: len(share.layers) for share, stage in zip(self._planned, self.stages, strict=True)}
        placement = ", ".join(f"{count} on {device.name}" for device, count in counts.items())
        log.info("%s is split by layers: %s.", self._name, placement)
        if on_cpu := sum(count for device, count in counts.items() if not device.is_gpu):
            log.warning(
                "SLOW PATH: the CPU runs %d of the %d layers of %s, as the GPUs are too small for it. Fewer bits, or "
                "a lower --max-seq-len, may make it fit. --device cuda refuses such a model instead.",
                on_cpu,
                sum(counts.values()),
                self._name,
            )
        for stage in self.stages:
            stage.load(_DeviceLoadContext(context, stage.device))

    def start(self, capacity: Capacity) -> PipelineParallelRunner:
        runner = PipelineParallelRunner(self.stages, capacity)
        if runner.buffers.pads_batches and not self._has_started:  # a wake cannot spare the time
            runner.capture_common_graphs()
        self._has_started = True
        return runner

    def sleep(self) -> None:
        self._on_each_device(NativeModel.sleep)

    def wake(self) -> None:
        self._on_each_device(NativeModel.wake)

    def drop_host_copy(self) -> None:
        self._on_each_device(NativeModel.drop_host_copy)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()

    def _on_each_device(self, action: Callable[[NativeModel], None]) -> None:
        for stage in self.stages:
            with stage.device.current():
                action(stage)
