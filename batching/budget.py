"""Bounds what all requests hold together, so that no tenant can take it all."""

from collections import Counter
from typing import Self

import psutil

from batching.errors import InvalidRequest, QueueFull
from batching.settings import Limits

MIB = 1 << 20


class Budget:
    """A budget is an amount that requests share. Only the event loop uses it.

    A tenant gets `share` of what the other tenants leave. A request must leave its tenant as much room as it holds
    itself, so large requests are refused before small ones are.
    """

    def __init__(self, total: int, what: str, flag: str, share: float = 0.5) -> None:
        self._total = total
        self._what = what  # for errors, as is the flag that sets the total
        self._flag = flag
        self._share = share
        self._held = Counter[str]()
        self._held_by_all = 0

    def claim(self, tenant: str) -> "Claim":
        return Claim(self, tenant)

    def check(self, tenant: str, size: int, more: int) -> None:
        """Raises unless a request of the tenant's may grow by `more`, to `size`."""
        most = self._total * self._share / 2
        if size > most:
            raise InvalidRequest(
                f"The request needs {size / MIB:,.1f} MiB of {self._what}, and one request may have "
                f"{most / MIB:,.1f} MiB, which is a quarter of {self._flag}. Split it, or ask for less."
            )
        own = self._held[tenant]
        left_by_others = self._total - (self._held_by_all - own)
        room = left_by_others * self._share - own
        if more + size > room:
            raise QueueFull(f"Requests under way hold your share of {self._what} ({self._flag}). Try again.")

    def add(self, tenant: str, amount: int) -> None:
        self._held[tenant] += amount
        self._held_by_all += amount


class Claim:
    """A claim is what one request holds of a budget. Leaving its block gives all of that back."""

    def __init__(self, budget: Budget, tenant: str) -> None:
        self._budget = budget
        self._tenant = tenant
        self._size = 0

    def check(self, amount: int) -> None:
        self._budget.check(self._tenant, self._size + amount, amount)

    def take(self, amount: int) -> None:
        self.check(amount)
        self.add(amount)

    def add(self, amount: int) -> None:
        """Without a check, for what is too late to refuse. A negative amount is given back."""
        self._budget.add(self._tenant, amount)
        self._size += amount

    def release(self) -> None:
        self.add(-self._size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


def request_memory(limits: Limits) -> Budget:
    given_mib = limits.max_request_memory
    total_bytes = int(given_mib * MIB) if given_mib else psutil.virtual_memory().total // 8
    return Budget(total_bytes, "memory for tokens, images and logprobs", "--max-request-memory")
