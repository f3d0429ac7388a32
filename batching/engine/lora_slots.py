"""Loads LoRA adapters into a model's slots as requests need them, and evicts the least recently used."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from batching.engine.commands import Waiter, model_of
from batching.engine.device_thread import DeviceThread
from batching.errors import BatchingError, ModelError
from batching.scheduling.sequence import SequenceState
from batching.types.backend import Runner, SupportsLoRA
from batching.types.model import SLOT_RANKS, Adapter

log = logging.getLogger(__name__)


class LoRASlotManager:
    """A LoRASlotManager holds a request, or a load command, back until its adapter is loaded.

    The request waits here and not in the scheduler, so that requests for the base model go past it.
    """

    def __init__(self, runner: Runner, device: DeviceThread, on_change: Callable[[], None]) -> None:
        self.waiting: dict[Waiter, Adapter] = {}  # oldest first
        self._runner = runner
        self._device = device
        self._on_change = on_change
        self._slot_count = runner.capacity.adapter_slots
        self._loaded: dict[Adapter, list[int]] = {}  # with their slots, least recently used first
        self._loading: asyncio.Task[None] | None = None
        self._just_loaded: Adapter | None = None  # its requests have not been let through yet

    @property
    def idle(self) -> bool:
        return not (self.waiting or self._loading)

    def add(self, waiter: Waiter, adapter: Adapter) -> None:
        if adapter.slots > self._slot_count:
            message = (
                f"The adapter {model_of(waiter).name} has rank {adapter.rank}, and its base has room for "
                f"{self._slot_count * SLOT_RANKS} ranks. Raise --lora-ranks for the base."
            )
            waiter.fail(ModelError(message))
            return
        self.waiting[waiter] = adapter
        self._on_change()

    def remove(self, waiter: Waiter) -> None:
        if self.waiting.pop(waiter, None):
            self._on_change()

    def ready(self, sequences: Iterable[SequenceState]) -> list[Waiter]:
        """Takes out the requests that may join `sequences`, and starts to load the next adapter.

        No request passes one that lacks slots, except that all requests of a just loaded adapter go together.
        """
        if not self.waiting:
            return []
        ready = []
        is_blocked = False
        in_use = {sequence.request.adapter for sequence in sequences} | {self._just_loaded}
        for waiter, adapter in list(self.waiting.items()):
            may_pass = not is_blocked or adapter == self._just_loaded
            if adapter in self._loaded and may_pass:
                self._loaded[adapter] = self._loaded.pop(adapter)  # now the most recently used
                in_use.add(adapter)
                del self.waiting[waiter]
                ready.append(waiter)
            elif not (is_blocked or self._loading):
                is_blocked = not self._start_loading(adapter, in_use)
        if ready or self._just_loaded:  # slots that were kept here may turn out to be unused
            self._just_loaded = None
            self._on_change()
        return ready

    def _start_loading(self, adapter: Adapter, in_use: set[Adapter | None]) -> bool:
        """Evicts unused adapters to make room for it. Returns False if that would not be enough."""
        evictable = [loaded for loaded in self._loaded if loaded not in in_use]
        taken_slots = {slot for slots in self._loaded.values() for slot in slots}
        free_slots = [slot for slot in range(self._slot_count) if slot not in taken_slots]
        if len(free_slots) + sum(loaded.slots for loaded in evictable) < adapter.slots:
            return False
        while len(free_slots) < adapter.slots:
            evicted = evictable.pop(0)
            free_slots += self._loaded.pop(evicted)
        self._loading = asyncio.create_task(self._load_adapter(adapter, free_slots[: adapter.slots]))
        return True

    async def _load_adapter(self, adapter: Adapter, slots: list[int]) -> None:
        try:
            assert isinstance(self._runner, SupportsLoRA)
            copy_to_slots = await asyncio.to_thread(self._runner.read_adapter, adapter)
            await self._device.run(lambda: copy_to_slots(slots))
            self._loaded[adapter] = slots
            self._just_loaded = adapter
        except Exception as error:
            message = f"Cannot load the adapter in {adapter.path.parent}: {error}"
            log.warning("%s", message, exc_info=not isinstance(error, BatchingError))
            for waiter, wanted in list(self.waiting.items()):
                if wanted == adapter:
                    del self.waiting[waiter]
                    waiter.fail(ModelError(message))
        finally:
            self._loading = None
            self._on_change()
