"""Which models make room for another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from batching.types.backend import T


@dataclass(frozen=True, slots=True)
class Occupant(Generic[T]):
    key: T
    held_bytes: int
    spare_bytes: int  # of those, what its cache can give up and still hold its context


@dataclass(frozen=True, slots=True)
class EvictionPolicy(Generic[T]):
    leaving: list[T]
    shrinking: dict[T, int]  # the bytes that each gives up

    @property
    def involved(self) -> list[T]:
        return [*self.leaving, *self.shrinking]


def place(needed_bytes: int, free_bytes: int, occupants: Sequence[Occupant[T]], most_models: int) -> EvictionPolicy[T]:
    """`occupants` leave in the order given. Caches shrink only if that is not enough, and then share what is over."""
    staying, leaving = list(occupants), []
    while staying and (
        len(staying) >= most_models or free_bytes + sum(each.spare_bytes for each in staying) < needed_bytes
    ):
        leaving.append(first := staying.pop(0))
        free_bytes += first.held_bytes
    for each in reversed(leaving[:-1]):  # a small one may stay after all, if a large one had to go too
        if len(staying) + 1 < most_models and free_bytes - each.held_bytes >= needed_bytes:
            leaving.remove(each)
            staying.append(each)
            free_bytes -= each.held_bytes

    shrinking = {}
    if free_bytes < needed_bytes:
        # Models that need more get more of what is over.
        least = {each.key: each.held_bytes - each.spare_bytes for each in staying}
        over = free_bytes + sum(each.spare_bytes for each in staying) - needed_bytes
        for each in staying:
            if (given := each.spare_bytes - over * least[each.key] // (needed_bytes + sum(least.values()))) > 0:
                shrinking[each.key] = given
    return EvictionPolicy([each.key for each in leaving], shrinking)
