"""Lends a training job memory beside a loaded model, out of what is free and what the KV caches can spare."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from batching.engine.device_thread import DeviceThread
from batching.engine.managed_model import ManagedModel
from batching.engine.model_manager import ModelManager
from batching.engine.residency_policy import LeaseSnapshot
from batching.errors import BatchingError
from batching.memory.eviction import EvictionPlan
from batching.memory.ledger import GIB
from batching.registry.support import pipeline_parallel_error
from batching.types.model import ModelKey

_MODEL_EVICTED = "Its model has left the device."


class DeviceBusy(BatchingError):
    """A DeviceBusy says that a training job cannot have the device for now. The job may ask again."""


@dataclass(slots=True, eq=False)
class MemoryLease:
    """A MemoryLease is a training job's hold on device memory and on the weights of its base model."""

    base_model: ManagedModel
    device: DeviceThread
    min_bytes: int
    size_bytes: int  # first those wanted, then those granted
    swap_wait_s: float  # how long the job may go on after a recall for a swap
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str = ""
    recalled_for: Literal["swap", "order"] | None = None  # `order`: a command to sleep or to unload
    is_due: bool = False  # now, and not at the end of the work in progress
    returned: asyncio.Event = field(default_factory=asyncio.Event)

    def give_way(self) -> None:
        """On the device thread: let the waiting inference steps run, and raise if the lease is due."""
        self.device.run_queued_jobs()
        if self.is_due:
            raise DeviceBusy("The device is wanted back.")

    async def recall(self, for_swap: bool) -> None:
        self.recalled_for = "swap" if for_swap else "order"
        with suppress(TimeoutError):
            await asyncio.wait_for(self.returned.wait(), self.swap_wait_s if for_swap else 0)
        self.is_due = True
        await self.returned.wait()


class MemoryLeaseManager:
    """A MemoryLeaseManager holds the one lease that can exist at a time. The residency loop grants or refuses it."""

    def __init__(
        self, model_manager: ModelManager, device: DeviceThread, swap_wait_s: float, on_change: Callable[[], None]
    ) -> None:
        self._manager = model_manager
        self._device = device
        self._swap_wait_s = swap_wait_s
        self._on_change = on_change
        self._pending: MemoryLease | None = None  # asked for, and not answered yet
        self._free_bytes = 0  # when it was asked for

    @asynccontextmanager
    async def lease(self, key: ModelKey, min_bytes: int, wanted_bytes: int) -> AsyncIterator[MemoryLease]:
        """The model must be loaded. It stays so until the block is left, which `recalled_for` asks for."""
        self._free_bytes = await self._manager.measure_free_bytes()
        managed = self._manager.managed_models.get(key)
        if not managed:
            raise DeviceBusy(_MODEL_EVICTED)
        if managed.is_split:
            raise pipeline_parallel_error("fine-tuning")
        lease = MemoryLease(managed, self._device, min_bytes, wanted_bytes, self._swap_wait_s)
        self._pending = lease
        try:
            self._on_change()
            await lease.answered.wait()
            if lease.refusal:
                raise DeviceBusy(lease.refusal)
            yield lease
        finally:
            self._pending = None
            managed.recall_lease = None
            managed.grants.pop("training", None)
            lease.returned.set()
            self._on_change()
            if not lease.refusal:
                await self._manager.release_memory(thoroughly=True)

    def snapshot(self) -> LeaseSnapshot | None:
        lease = self._pending
        if not lease:
            return None
        base = lease.base_model
        return LeaseSnapshot(base.key, base.state, lease.min_bytes, lease.size_bytes, self._free_bytes)

    async def grant(self, size_bytes: int, eviction: EvictionPlan[ModelKey]) -> None:
        """The models that `eviction` involves must be idle."""
        lease = self._pending
        assert lease
        base = lease.base_model
        shrunk = [self._manager.managed_models[key] for key in eviction.shrunk]
        await self._manager.make_room(eviction)
        for managed in shrunk:
            managed.is_shrunk = True  # on a CPU too, so that it grows back
        free_bytes = await self._manager.measure_free_bytes()
        if free_bytes < lease.min_bytes or not base.state.is_resident:
            self._answer(lease, "Something else has taken the memory that was to be lent.")
        elif self._pending is lease:  # or the job has been canceled meanwhile
            lease.size_bytes = min(size_bytes, free_bytes)
            base.grants["training"] = lease.size_bytes
            base.recall_lease = lease.recall
            self._answer(lease)

    def refuse(self, spare_bytes: int) -> None:
        lease = self._pending
        assert lease
        base = lease.base_model
        if not base.state.is_resident:
            self._answer(lease, _MODEL_EVICTED)
            return
        self._answer(
            lease,
            f"Training needs {lease.min_bytes / GIB:.2f} GiB, and {spare_bytes / GIB:.2f} GiB can be spared beside a "
            f"cache for the context of {base.context_tokens} tokens. Close other programs, restart with a lower "
            "--max-seq-len or --cache-tokens, or train on shorter examples.",
        )

    def _answer(self, lease: MemoryLease, refusal: str = "") -> None:
        if self._pending is lease:
            self._pending = None
        lease.refusal = refusal
        lease.answered.set()
