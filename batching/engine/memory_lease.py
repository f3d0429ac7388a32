"""Lends a training job memory beside a loaded model, out of what is free and what the caches can spare."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from batching.engine.device_thread import DeviceThread
from batching.engine.model_manager import Housing, Lodger
from batching.errors import BatchingError
from batching.memory.eviction import Occupant, Placement, place
from batching.memory.ledger import GIB
from batching.registry.support import refuse_split
from batching.types.model import Weights


class NoRoom(BatchingError):
    """For now. The borrower may ask again."""


@dataclass(slots=True, eq=False)
class Loan:
    lodger: Lodger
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


class Lender:
    """One loan at a time. The engine's loop makes its moves, as it does those for a model."""

    def __init__(self, housing: Housing, device: DeviceThread, patience_s: float, wake: Callable[[], None]) -> None:
        self.device = device
        self._housing, self._patience_s, self._wake = housing, patience_s, wake
        self._asked: Loan | None = None
        self._free_bytes = 0

    @asynccontextmanager
    async def lending(self, weights: Weights, least_bytes: int, wanted_bytes: int) -> AsyncIterator[Loan]:
        """The model must be loaded. It stays so until the block is left, which `recalled_for` asks for."""
        self._free_bytes = await self._housing.measure()
        if not (lodger := self._housing.lodgers.get(weights)):
            raise NoRoom("Its model has left the device.")
        if lodger.is_split:
            raise refuse_split("fine-tuning")
        self._asked = loan = Loan(lodger, self.device, least_bytes, wanted_bytes, self._patience_s)
        try:
            self._wake()
            await loan.answered.wait()
            if loan.refusal:
                raise NoRoom(loan.refusal)
            yield loan
        finally:
            self._asked = lodger.recall = None
            lodger.grants.pop("training", None)
            loan.returned.set()
            self._wake()
            if not loan.refusal:
                await self._housing.release_memory()

    def placement(self) -> Placement[Weights] | None:
        """For a loan that waits. It is refused if no placement will do."""
        if not (loan := self._asked):
            return None
        occupants = [
            Occupant(weights, each.held_bytes, max(0, each.cache_bytes - each.least_bytes))
            for weights, each in sorted(self._housing.lodgers.items(), key=lambda pair: pair[1] is loan.lodger)
            if each.resident
        ]
        spare_bytes = self._free_bytes + sum(each.spare_bytes for each in occupants)
        loan.size_bytes = max(loan.least_bytes, min(loan.size_bytes, spare_bytes))
        placement = place(loan.size_bytes, self._free_bytes, occupants, len(occupants) + 1)
        if not loan.lodger.resident:
            self._answer(loan, "Its model has left the device.")
        elif loan.lodger.model.weights in placement.leaving:
            self._answer(
                loan,
                f"Training needs {loan.least_bytes / GIB:.2f} GiB, and {max(0, spare_bytes) / GIB:.2f} GiB can be "
                f"spared beside a cache for the context of {loan.lodger.context_tokens} tokens. Close other programs, "
                "restart with a lower --max-seq-len or --cache-tokens, or train on shorter examples.",
            )
        return placement if self._asked else None

    async def grant(self, placement: Placement[Weights]) -> None:
        """The models that `placement` involves must be idle."""
        housing, loan = self._housing, self._asked
        assert loan
        for weights in placement.leaving:
            await housing.move_out(weights, sleep=True)
        for weights, given_bytes in placement.shrinking.items():
            lodger = housing.lodgers[weights]
            await housing.resize(weights, lodger.cache_bytes - given_bytes)
            lodger.is_shrunk = True
        free_bytes = await housing.measure()
        if free_bytes < loan.least_bytes or not loan.lodger.resident:
            self._answer(loan, "Something else has taken the memory that was to be lent.")
        elif self._asked is loan:
            loan.size_bytes = min(loan.size_bytes, free_bytes)
            loan.lodger.grants["training"], loan.lodger.recall = loan.size_bytes, loan.recall
            self._answer(loan)

    def _answer(self, loan: Loan, refusal: str = "") -> None:
        self._asked, loan.refusal = None if self._asked is loan else self._asked, refusal
        loan.answered.set()
