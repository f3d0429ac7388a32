"""The states of recurrent layers: one for each running sequence, and snapshots in the slots that are left.

The device runs steps in order, so a snapshot's slot may be taken as soon as the copy out of it has been planned.
"""

from batching.records import NO_WINDOW, PAGE_TOKENS
from batching.scheduling.pool import Pool
from batching.scheduling.sequence import Sequence

MARK_SPACING = 2  # in pages: a snapshot that is closer to the one before saves too little


class States:
    def __init__(self, count: int) -> None:
        self.pool = Pool(count)
        self.held: dict[Sequence, int] = {}
        self._rolling: dict[Sequence, bytes] = {}  # the name of each reply's latest snapshot

    def resumes_at(self, sequence: Sequence, point: int) -> bool:
        return sequence.name_of(point - 1) in self.pool.by_name

    def refresh(self, sequence: Sequence, point: int) -> None:
        self.pool.refresh([sequence.name_of(point - 1)])

    def fits(self, sequence: Sequence, point: int) -> bool:
        return bool(self.pool.free)

    def open(self, sequence: Sequence, point: int) -> tuple[int, int | None]:
        """Its slot, and the snapshot to copy there."""
        snapshot = None
        if point:
            snapshot = self.pool.by_name[sequence.name_of(point - 1)]
            self.refresh(sequence, point)
        self.held[sequence] = self.pool.take()
        return self.held[sequence], snapshot

    def room_tokens(self, sequence: Sequence) -> int:
        """A state is only seen between steps, so a chunk must end at each mark."""
        ahead = (mark * PAGE_TOKENS - sequence.planned_tokens for mark in sequence.marks)
        return next((tokens for tokens in ahead if tokens > 0), NO_WINDOW)

    def snapshot(self, sequence: Sequence) -> int | None:
        """A slot for its state after the planned tokens, if that state is worth keeping."""
        point, beyond = divmod(sequence.planned_tokens, PAGE_TOKENS)
        if beyond or (point not in sequence.marks and not self._rolls(sequence, point)):
            return None
        return self.pool.take() if self.pool.free else None

    def settle(self, sequence: Sequence, snapshot: int) -> None:
        if (point := sequence.settled_pages) * PAGE_TOKENS == sequence.computed_tokens:
            self.pool.publish(snapshot, name := sequence.name_of(point - 1))
            if point not in sequence.marks:
                self._rolling[sequence] = name
        self.pool.release([snapshot])

    def close(self, sequence: Sequence) -> None:
        self._rolling.pop(sequence, None)
        self.pool.release([self.held.pop(sequence)])

    def _rolls(self, sequence: Sequence, point: int) -> bool:
        """Nobody knows where a reply will end, so one snapshot follows it from page to page, if slots are plenty."""
        if point < sequence.marks[-1] + MARK_SPACING or sequence.planned_tokens < len(sequence.tokens):
            return False
        if (previous := self.pool.by_name.get(self._rolling.pop(sequence, b""))) is not None:
            self.pool.forget(previous)
            return True
        return len(self.pool.free) > 2 * len(self.held)
