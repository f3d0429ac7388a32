"""A pool of pages or of states. Those that have a name stay findable once they are free, which is the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice


class Pool:
    def __init__(self, size: int) -> None:
        self.users = [0] * size
        # In the order of reuse: nameless slots, then those that were released longest ago.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self.by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self.released: OrderedDict[int, bytes] = OrderedDict()  # named slots, until the prompt store has seen them

    def nameless(self, most: int) -> int:
        """How many slots, up to `most`, can be taken without losing a name."""
        return sum(slot not in self._names for slot in islice(self.free, most))

    def share(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.free.pop(slot, None)
            self.users[slot] += 1

    def take(self) -> int:
        slot, _ = self.free.popitem(last=False)
        self.forget(slot)
        self.users[slot] = 1
        return slot

    def publish(self, slot: int, name: bytes) -> None:
        # Of two with equal contents, one that is in use will last longer than one that is free.
        if (other := self.by_name.get(name, -1)) in self.free:
            self.forget(other)
        if self.by_name.setdefault(name, slot) == slot:
            self._names[slot] = name

    def forget(self, slot: int) -> None:
        if name := self._names.pop(slot, None):
            del self.by_name[name]
            self.released.pop(slot, None)
        if slot in self.free:
            self.free.move_to_end(slot, last=False)

    def refresh(self, names: Iterable[bytes]) -> None:
        """Make these the last to be reused."""
        for name in names:
            if (slot := self.by_name.get(name, -1)) in self.free:
                self.free.move_to_end(slot)
                self._note(slot)

    def release(self, slots: Sequence[int]) -> None:
        # Last first: a prefix is of use without its tail, but not the other way round.
        for slot in reversed(slots):
            self.users[slot] -= 1
            if not self.users[slot]:
                self.free[slot] = None
                self.free.move_to_end(slot, last=slot in self._names)
            self._note(slot)

    def adopt(self, names: Sequence[bytes]) -> list[int]:
        """Free slots under these names, for contents that come from elsewhere."""
        slots = [self.take() for _ in names]
        for slot, name in zip(slots, names, strict=True):
            self.publish(slot, name)
        self.release(slots)
        return slots

    def _note(self, slot: int) -> None:
        if name := self._names.get(slot):
            self.released[slot] = name
            self.released.move_to_end(slot)
