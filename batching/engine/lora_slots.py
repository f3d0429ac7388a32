"""Adapters take turns in a model's slots. A request waits here, not in the scheduler, so the base's go past it."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from batching.engine.device_thread import DeviceThread
from batching.engine.output_collector import OutputCollector
from batching.errors import BatchingError, ModelError
from batching.scheduling.sequence import SequenceState
from batching.types.backend import Runner, SupportsLoRA
from batching.types.model import SLOT_RANKS, Adapter

log = logging.getLogger(__name__)


class LoRASlotManager:
    def __init__(self, runner: Runner, device: DeviceThread, on_change: Callable[[], None]) -> None:
        self.waiting: dict[OutputCollector, Adapter] = {}  # oldest first
        self._placing: asyncio.Task[None] | None = None
        self._runner, self._device, self._on_change = runner, device, on_change
        self._slots = runner.capacity.adapter_slots
        self._placed: dict[Adapter, list[int]] = {}  # by last use
        self._newest: Adapter | None = None

    @property
    def idle(self) -> bool:
        return not (self.waiting or self._placing)

    def add(self, channel: OutputCollector, adapter: Adapter) -> None:
        if adapter.slots <= self._slots:
            self.waiting[channel] = adapter
            self._on_change()
        else:
            room = f"its base has room for {self._slots * SLOT_RANKS} ranks. Raise --lora-ranks for the base"
            channel.fail(ModelError(f"The adapter {channel.request.model.name} has rank {adapter.rank}, and {room}."))

    def remove(self, channel: OutputCollector) -> None:
        if self.waiting.pop(channel, None):
            self._on_change()

    def ready(self, sequences: Iterable[SequenceState]) -> list[OutputCollector]:
        """Those that may join `sequences`. None passes one that lacks slots, but a turn takes all of its adapter's."""
        if not self.waiting:
            return []
        ready, is_blocked = [], False
        in_use = {sequence.request.adapter for sequence in sequences} | {self._newest}
        for channel, adapter in list(self.waiting.items()):
            if adapter in self._placed and (adapter == self._newest or not is_blocked):
                self._placed[adapter] = self._placed.pop(adapter)
                in_use.add(self.waiting.pop(channel))
                ready.append(channel)
            elif not (is_blocked or self._placing):
                is_blocked = not self._begin(adapter, in_use)
        if ready or self._newest:  # slots that were kept here may turn out to be unused
            self._newest = None
            self._on_change()
        return ready

    def _begin(self, adapter: Adapter, in_use: set[Adapter | None]) -> bool:
        unused = [each for each in self._placed if each not in in_use]
        free = sorted(set(range(self._slots)).difference(*self._placed.values()))
        if len(free) + sum(each.slots for each in unused) < adapter.slots:
            return False
        while len(free) < adapter.slots:
            free += self._placed.pop(unused.pop(0))
        self._placing = asyncio.create_task(self._place(adapter, free[: adapter.slots]))
        return True

    async def _place(self, adapter: Adapter, slots: list[int]) -> None:
        try:
            assert isinstance(self._runner, SupportsLoRA)
            place = await asyncio.to_thread(self._runner.read_adapter, adapter)
            await self._device.run(lambda: place(slots))
            self._placed[adapter], self._newest = slots, adapter
        except Exception as error:
            problem = f"Cannot load the adapter in {adapter.path.parent}: {error}"
            log.warning("%s", problem, exc_info=not isinstance(error, BatchingError))
            for channel in [channel for channel, each in self.waiting.items() if each == adapter]:
                del self.waiting[channel]
                channel.fail(ModelError(problem))
        finally:
            self._placing = None
            self._on_change()
