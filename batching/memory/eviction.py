"""Chooses the models that are evicted, and the KV caches that shrink, to make room on a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from batching.types.backend import T


@dataclass(frozen=True, slots=True)
class Occupant(Generic[T]):
    """An Occupant is a model that holds memory on the device."""

    key: T
    held_bytes: int
    spare_bytes: int  # of those, what its KV cache can give up and still hold its context

    @property
    def min_bytes(self) -> int:
        return self.held_bytes - self.spare_bytes


@dataclass(frozen=True, slots=True)
class EvictionPlan(Generic[T]):
    """An EvictionPlan names the models that give up memory: all of it, or a part of their KV cache."""

    evicted: list[T]
    shrunk: dict[T, int]  # the bytes that each gives up

    @property
    def involved(self) -> list[T]:
        return [*self.evicted, *self.shrunk]


def plan_eviction(
    needed_bytes: int, free_bytes: int, occupants: Sequence[Occupant[T]], max_models: int
) -> EvictionPlan[T]:
    """Evict `occupants` in the order given, until the newcomer fits beside the smallest KV caches of the rest."""
    staying = list(occupants)
    evicted = []
    while staying:
        spare_bytes = sum(occupant.spare_bytes for occupant in staying)
        if len(staying) < max_models and free_bytes + spare_bytes >= needed_bytes:
            break
        victim = staying.pop(0)
        evicted.append(victim)
        free_bytes += victim.held_bytes

    for victim in reversed(evicted[:-1]):  # a small one may stay after all, if a large one had to go too
        if len(staying) + 1 < max_models and free_bytes - victim.held_bytes >= needed_bytes:
            evicted.remove(victim)
            staying.append(victim)
            free_bytes -= victim.held_bytes

    shrunk = _shrink_caches(needed_bytes, free_bytes, staying) if free_bytes < needed_bytes else {}
    return EvictionPlan([victim.key for victim in evicted], shrunk)


def _shrink_caches(needed_bytes: int, free_bytes: int, staying: Sequence[Occupant[T]]) -> dict[T, int]:
    """Each model, the newcomer included, gets its minimum, and of the surplus a share in proportion to that."""
    surplus_bytes = free_bytes + sum(occupant.spare_bytes for occupant in staying) - needed_bytes
    total_min_bytes = needed_bytes + sum(occupant.min_bytes for occupant in staying)
    shrunk = {}
    for occupant in staying:
        kept_bytes = surplus_bytes * occupant.min_bytes // total_min_bytes
        if occupant.spare_bytes > kept_bytes:
            shrunk[occupant.key] = occupant.spare_bytes - kept_bytes
    return shrunk
