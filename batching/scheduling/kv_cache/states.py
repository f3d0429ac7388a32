"""The states of recurrent layers: one for each running sequence, and snapshots in the slots that are left.

The device runs steps in order, so a snapshot's slot may be taken as soon as the copy out of it has been planned.
"""

from batching.scheduling.kv_cache.pool import Pool
from batching.scheduling.sequence import SequenceState
from batching.types.step import NO_WINDOW, PAGE_TOKENS

MARK_SPACING = 2  # in pages: a snapshot that is closer to the one before saves too little


class StateManager:
    def __init__(self, count: int) -> None:
        self.pool = Pool(count)
        self.held: dict[SequenceState, int] = {}
        self._rolling: dict[SequenceState, bytes] = {}  # the name of each reply's latest snapshot

    def needed_at(self, point: int) -> range:
        """A snapshot has the name of the page before it."""
        return range(point - 1, point)

    def fits(self, sequence: SequenceState, point: int) -> bool:
        """Rather than take a system prompt's snapshot, it waits for the slot of one that is in flight."""
        in_flight = len(self.pool.users) - len(self.pool.free) - len(self.held)
        return len(self.pool.free) > (self._spare_openings() if in_flight else 0)

    def open(self, sequence: SequenceState, point: int) -> tuple[int, int | None]:
        """Its slot, and the snapshot to copy there."""
        names = [sequence.name_of(point - 1)] if point else []
        snapshot = self.pool.by_name[names[0]] if names else None
        self._spare_openings()
        self.pool.refresh(names)
        self.held[sequence] = self.pool.take()
        return self.held[sequence], snapshot

    def room_tokens(self, sequence: SequenceState) -> int:
        """A state is only seen between steps, so a chunk must end at each mark."""
        ahead = (mark * PAGE_TOKENS - sequence.planned_tokens for mark in sequence.marks)
        return next((tokens for tokens in ahead if tokens > 0), NO_WINDOW)

    def snapshot(self, sequence: SequenceState) -> int | None:
        """A slot for its state after the planned tokens, if that state is worth keeping."""
        point, beyond = divmod(sequence.planned_tokens, PAGE_TOKENS)
        if beyond or (point not in sequence.marks and not self._rolls(sequence, point)):
            return None
        return self.pool.take() if len(self.pool.free) > self._spare_openings() else None

    def settle(self, sequence: SequenceState, snapshot: int) -> None:
        if (point := sequence.settled_pages) * PAGE_TOKENS == sequence.computed_tokens:
            self.pool.publish(snapshot, name := sequence.name_of(point - 1))
            if point not in sequence.marks:
                self._rolling[sequence] = name
        self.pool.release([snapshot])

    def close(self, sequence: SequenceState) -> None:
        self._rolling.pop(sequence, None)
        self.pool.release([self.held.pop(sequence)])

    def _spare_openings(self) -> int:
        """Keep the snapshots after the running sequences' system prompts from being next in line. Counts them."""
        points = {each: each.request.shared_tokens // PAGE_TOKENS for each in self.held}
        names = {each.name_of(point - 1) for each, point in points.items() if point} & self.pool.by_name.keys()
        self.pool.refresh(names)
        return len(names)

    def _rolls(self, sequence: SequenceState, point: int) -> bool:
        """Nobody knows where a reply will end, so one snapshot follows it from page to page, if slots are plenty."""
        if point < sequence.marks[-1] + MARK_SPACING or sequence.planned_tokens < len(sequence.tokens):
            return False
        if (previous := self.pool.by_name.get(self._rolling.pop(sequence, b""))) is not None:
            self.pool.forget(previous)
            return True
        return len(self.pool.free) > 2 * len(self.held)
