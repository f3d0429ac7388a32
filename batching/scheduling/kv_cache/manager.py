"""Every kind of cache that a model has, as one: where a sequence can resume, and where later ones should be able to.

Full attention resumes after any page. Windowed and recurrent layers resume only where a sequence left them a mark.
"""

from collections.abc import Callable

from batching.scheduling.kv_cache.pages import PageManager
from batching.scheduling.kv_cache.states import MARK_SPACING, StateManager
from batching.scheduling.sequence import SequenceState
from batching.types.memory import Capacity
from batching.types.step import NO_WINDOW, PAGE_TOKENS, Admission, ScheduledTokens

_STRIDE_PAGES = 4096 // PAGE_TOKENS
# A template ends a prompt with a few tokens, such as an opened thought, that it leaves out of later turns.
_FICKLE_TOKENS = 8

Has = Callable[[int, bytes], bool]  # of a kind's index and a name


class KVCacheManager:
    def __init__(self, capacity: Capacity) -> None:
        self.tables = [PageManager(capacity.pages, NO_WINDOW)]
        if capacity.window:
            self.tables.append(PageManager(capacity.window_pages, capacity.window))
        self.states = StateManager(capacity.states) if capacity.states else None
        self.kinds: list[PageManager | StateManager] = [*self.tables, *([self.states] if self.states else [])]
        self._reuses_prefixes = capacity.reuses_prefixes
        # One long prompt must not push out every other's marks.
        windows = capacity.window and capacity.window_pages * PAGE_TOKENS // capacity.window
        self._most_strides = max(capacity.states, windows) // 4

    def fits(self, sequence: SequenceState) -> bool:
        point, _ = self._resume_point(sequence, self._holds)
        return all(kind.fits(sequence, point) for kind in self.kinds)

    def admit(self, sequence: SequenceState, row: int) -> Admission | None:
        point, known = self._resume_point(sequence, self._holds)
        if not all(kind.fits(sequence, point) for kind in self.kinds):
            return None

        # A conversation resumes further on, but keeps its system prompt's mark alive for the next one.
        if 0 < (shared := sequence.request.shared_tokens // PAGE_TOKENS) < point:
            for kind in self.kinds[1:]:
                kind.pool.refresh(map(sequence.name_of, reversed(kind.needed_at(shared))))
        sequence.row, sequence.marks = row, self._marks(sequence, point, known, shared)
        sequence.computed_tokens = sequence.planned_tokens = point * PAGE_TOKENS
        tables = tuple(table.open(sequence, point) for table in self.tables)
        state, snapshot = self.states.open(sequence, point) if self.states else (0, None)
        return Admission(row, sequence.request, tuple(sequence.tokens), point * PAGE_TOKENS, tables, state, snapshot)

    def elsewhere(self, sequence: SequenceState, stored: Has) -> list[tuple[int, list[bytes]]]:
        """By kind, the `stored` names with which it would resume further on. Those that the pools have are kept."""
        point, _ = self._resume_point(sequence, lambda kind, name: self._holds(kind, name) or stored(kind, name))
        if point == self._resume_point(sequence, self._holds)[0]:
            return []
        missing = []
        for index, kind in enumerate(self.kinds):
            kind.pool.refresh(names := [sequence.name_of(place) for place in kind.needed_at(point)])
            missing.append((index, [name for name in names if not self._holds(index, name)]))
        return missing

    def could_hold(self, sequence: SequenceState) -> bool:
        """Whether all its tokens would have room now, were none of them shared."""
        pages = len(sequence.tokens) // PAGE_TOKENS
        return not self.tables[0].held or all(len(kind.needed_at(pages)) <= len(kind.pool.free) for kind in self.kinds)

    def room_tokens(self, sequence: SequenceState) -> int:
        """The most that it can compute in the next step."""
        return min([kind.room_tokens(sequence) for kind in self.kinds])

    def assign_within_page(self, sequence: SequenceState) -> ScheduledTokens | None:
        """A reply's one unplanned token, unless it begins or ends a page. Most need nothing from the pools."""
        request, start = sequence.request, sequence.planned_tokens
        if not 0 < start % PAGE_TOKENS < PAGE_TOKENS - 1 or start < len(request.prompt):
            return None
        sequence.planned_tokens += 1
        sequence.samples_in_flight += 1
        return ScheduledTokens(sequence.row, start, 1, True, request.top_logprobs)

    def assign(self, sequence: SequenceState, tokens: int, draft: tuple[int, ...] = ()) -> ScheduledTokens:
        request, start, samples = sequence.request, sequence.planned_tokens, tokens == sequence.unplanned_tokens
        sequence.planned_tokens += tokens
        sequence.samples_in_flight += samples
        snapshot = self.states.snapshot(sequence) if self.states else None
        sequence.planned_tokens += len(draft)
        new_pages = [(index, *taken) for index, table in enumerate(self.tables) for taken in table.extend(sequence)]
        return ScheduledTokens(
            sequence.row,
            start,
            tokens,
            samples,
            request.top_logprobs if samples else None,
            tuple(new_pages),
            snapshot,
            request.prompt[start + 1 : start + tokens + 1] if sequence.lacks_prompt_logprobs else (),
            request.prompt_logprobs or 0,
            request.pooling if samples else None,
            draft,
        )

    def retire(self, sequence: SequenceState, work: ScheduledTokens) -> None:
        sequence.samples_in_flight -= work.samples
        self._advance(sequence, work.tokens)
        if self.states and work.snapshot is not None:
            self.states.settle(sequence, work.snapshot)

    def accept(self, sequence: SequenceState, guessed_tokens: int) -> None:
        """That much of a draft was right. With recurrent layers, the next step computes those tokens again."""
        self._advance(sequence, 0 if self.states else guessed_tokens)
        sequence.planned_tokens = sequence.computed_tokens

    def release(self, sequence: SequenceState) -> None:
        for kind in self.kinds:
            kind.close(sequence)
            for place in range(sequence.settled_pages if sequence.is_spoiled else 0):
                kind.pool.forget(kind.pool.by_name.get(sequence.name_of(place), -1))

    def _advance(self, sequence: SequenceState, tokens: int) -> None:
        if sequence.computed_tokens % PAGE_TOKENS + tokens < PAGE_TOKENS:
            sequence.computed_tokens += tokens
            return
        settled_before = sequence.settled_pages
        sequence.computed_tokens += tokens
        if sequence.settled_pages > settled_before:
            for table in self.tables:
                table.settle(sequence, settled_before)

    def _holds(self, kind: int, name: bytes) -> bool:
        return name in self.kinds[kind].pool.by_name

    def _resume_point(self, sequence: SequenceState, has: Has) -> tuple[int, int]:
        """The last point that every kind can go on from, and the last that full attention could."""
        # The last token is always computed, since its logits are needed.
        known, reusable = 0, (len(sequence.tokens) - 1) // PAGE_TOKENS if self._reuses_prefixes else 0
        if sequence.lacks_prompt_logprobs:
            reusable = len(sequence.prompt_logprobs) // PAGE_TOKENS
        while known < reusable and has(0, sequence.name_of(known)):
            known += 1
        others = list(enumerate(self.kinds))[1:]
        for point in range(known, 0, -1):
            if sequence.last_break(point * PAGE_TOKENS) == point * PAGE_TOKENS and all(
                has(index, sequence.name_of(at)) for index, kind in others for at in reversed(kind.needed_at(point))
            ):
                return point, known
        return 0, known

    def _marks(self, sequence: SequenceState, start: int, diverged: int, shared: int) -> list[int]:
        end = (len(sequence.tokens) - _FICKLE_TOKENS) // PAGE_TOKENS
        stride = max(_STRIDE_PAGES, -(-(end - start) // (self._most_strides + 1)))
        marks = [start]
        for mark in sorted({shared, diverged, end, *range(start + stride, end - MARK_SPACING, stride)}):
            if mark >= marks[-1] + MARK_SPACING:
                marks.append(mark)
        return marks
