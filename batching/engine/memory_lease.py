"""Lends a training job memory beside a loaded model, out of what is free and what the caches can spare."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from batching.engine.device_thread import DeviceThread
from batching.engine.model_manager import LoadedModel, ModelManager
from batching.errors import BatchingError
from batching.memory.eviction import EvictionPolicy, Occupant, place
from batching.memory.ledger import GIB
from batching.registry.support import refuse_split
from batching.types.model import ModelKey


class NoRoom(BatchingError):
    """For now. The borrower may ask again."""


@dataclass(slots=True, eq=False)
class MemoryLease:
    loaded_model: LoadedModel
    device: DeviceThread
    least_bytes: int
    size_bytes: int  # first those wanted, then those granted
    patience_s: float
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str = ""
    recalled_for: Literal["swap", "order"] | None = None  # `order`: the model is to sleep or to unload
    is_due: bool = False  # now, and not at the end of the work in progress
    returned: asyncio.Event = field(default_factory=asyncio.Event)

    def give_way(self) -> None:
        """On the device thread."""
        self.device.give_way()
        if self.is_due:
            raise NoRoom("The device is wanted back.")

    async def recall(self, for_swap: bool) -> None:
        self.recalled_for = "swap" if for_swap else "order"
        with suppress(TimeoutError):
            await asyncio.wait_for(self.returned.wait(), self.patience_s if for_swap else 0)
        self.is_due = True
        await self.returned.wait()


class MemoryLeaseManager:
    """One loan at a time. The engine's loop makes its moves, as it does those for a model."""

    def __init__(
        self, model_manager: ModelManager, device: DeviceThread, patience_s: float, wake: Callable[[], None]
    ) -> None:
        self.device = device
        self._model_manager, self._patience_s, self._wake = model_manager, patience_s, wake
        self._asked: MemoryLease | None = None
        self._free_bytes = 0

    @asynccontextmanager
    async def lending(self, weights: ModelKey, least_bytes: int, wanted_bytes: int) -> AsyncIterator[MemoryLease]:
        """The model must be loaded. It stays so until the block is left, which `recalled_for` asks for."""
        self._free_bytes = await self._model_manager.measure()
        if not (loaded_model := self._model_manager.loaded_models.get(weights)):
            raise NoRoom("Its model has left the device.")
        if loaded_model.is_split:
            raise refuse_split("fine-tuning")
        self._asked = lease = MemoryLease(loaded_model, self.device, least_bytes, wanted_bytes, self._patience_s)
        try:
            self._wake()
            await lease.answered.wait()
            if lease.refusal:
                raise NoRoom(lease.refusal)
            yield lease
        finally:
            self._asked = loaded_model.recall = None
            loaded_model.grants.pop("training", None)
            lease.returned.set()
            self._wake()
            if not lease.refusal:
                await self._model_manager.release_memory()

    def placement(self) -> EvictionPolicy[ModelKey] | None:
        """For a loan that waits. It is refused if no placement will do."""
        if not (lease := self._asked):
            return None
        occupants = [
            Occupant(weights, each.held_bytes, max(0, each.cache_bytes - each.least_bytes))
            for weights, each in sorted(
                self._model_manager.loaded_models.items(), key=lambda pair: pair[1] is lease.loaded_model
            )
            if each.core
        ]
        spare_bytes = self._free_bytes + sum(each.spare_bytes for each in occupants)
        lease.size_bytes = max(lease.least_bytes, min(lease.size_bytes, spare_bytes))
        placement = place(lease.size_bytes, self._free_bytes, occupants, len(occupants) + 1)
        if not lease.loaded_model.core:
            self._answer(lease, "Its model has left the device.")
        elif lease.loaded_model.model.weights in placement.leaving:
            self._answer(
                lease,
                f"Training needs {lease.least_bytes / GIB:.2f} GiB, and {max(0, spare_bytes) / GIB:.2f} GiB can be "
                f"spared beside a cache for the context of {lease.loaded_model.context_tokens} tokens. Close other programs, "
                "restart with a lower --max-seq-len or --cache-tokens, or train on shorter examples.",
            )
        return placement if self._asked else None

    async def grant(self, placement: EvictionPolicy[ModelKey]) -> None:
        """The models that `placement` involves must be idle."""
        model_manager, lease = self._model_manager, self._asked
        assert lease
        for weights in placement.leaving:
            await model_manager.move_out(weights, sleep=True)
        for weights, given_bytes in placement.shrinking.items():
            loaded_model = model_manager.loaded_models[weights]
            await model_manager.resize(weights, loaded_model.cache_bytes - given_bytes)
            loaded_model.is_shrunk = True
        free_bytes = await model_manager.measure()
        if free_bytes < lease.least_bytes or not lease.loaded_model.core:
            self._answer(lease, "Something else has taken the memory that was to be lent.")
        elif self._asked is lease:
            lease.size_bytes = min(lease.size_bytes, free_bytes)
            lease.loaded_model.grants["training"], lease.loaded_model.recall = lease.size_bytes, lease.recall
            self._answer(lease)

    def _answer(self, lease: MemoryLease, refusal: str = "") -> None:
        self._asked, lease.refusal = None if self._asked is lease else self._asked, refusal
        lease.answered.set()
