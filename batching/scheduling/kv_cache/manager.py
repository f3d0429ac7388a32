"""KV cache allocation and prefix caching, over every kind of cache that a model has.

A prefix cache hit ends where all kinds can resume. Full attention resumes after any page. Sliding-window and recurrent
layers resume only at a checkpoint position, where an earlier sequence has left its window or a snapshot of its state.
A `position` lies between two pages of a sequence, and counts the pages before it.
"""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from batching.scheduling.kv_cache.pages import PageManager
from batching.scheduling.kv_cache.states import MIN_CHECKPOINT_SPACING, RecurrentStateManager
from batching.scheduling.sequence import SequenceState
from batching.scheduling.speculative.policy import Draft
from batching.types.memory import Capacity
from batching.types.step import NO_WINDOW, PAGE_TOKENS, AcceptedDraft, Admission, ScheduledTokens

CHECKPOINT_INTERVAL_PAGES = 4096 // PAGE_TOKENS
# A template ends a prompt with a few tokens, such as the opening of its reasoning, that it leaves out of later turns.
_GENERATION_PROMPT_TOKENS = 8
_FULL_ATTENTION = 0  # its index among the kinds
_NO_DRAFT = Draft()

CacheLookup = Callable[[int, bytes], bool]  # takes a kind's index and a page's hash


class PrefixCacheHit(NamedTuple):
    """A PrefixCacheHit says how many of a sequence's first pages are cached."""

    position: int  # where every kind of cache can resume
    full_attention_position: int  # where full attention alone could, which is where the prompt parts from earlier ones


class KVCacheManager:
    """A KVCacheManager finds a sequence's cached prefix, and allocates and frees its pages and recurrent state."""

    def __init__(self, capacity: Capacity) -> None:
        self.page_managers = [PageManager(capacity.pages, NO_WINDOW)]
        window_count = 0
        if capacity.window:
            self.page_managers.append(PageManager(capacity.window_pages, capacity.window))
            window_count = capacity.window_pages * PAGE_TOKENS // capacity.window
        self.states = RecurrentStateManager(capacity.states) if capacity.states else None
        self.kinds: list[PageManager | RecurrentStateManager] = list(self.page_managers)
        if self.states:
            self.kinds.append(self.states)
        self._enable_prefix_caching = capacity.reuses_prefixes
        # One long prompt must not evict every other's checkpoints.
        self._max_interval_checkpoints = max(capacity.states, window_count) // 4

    @property
    def free_tokens(self) -> int:
        """The room in full attention's free pages."""
        return len(self.page_managers[_FULL_ATTENTION].pool.free_slots) * PAGE_TOKENS

    def can_admit(self, sequence: SequenceState) -> bool:
        hit = self._find_prefix_cache_hit(sequence, self._is_cached)
        return all(kind.can_admit(sequence, hit.position) for kind in self.kinds)

    def admit(self, sequence: SequenceState, row: int) -> Admission | None:
        """Gives it its cached prefix, and new pages for the rest. Returns None if they do not fit."""
        hit = self._find_prefix_cache_hit(sequence, self._is_cached)
        if not all(kind.can_admit(sequence, hit.position) for kind in self.kinds):
            return None

        # A conversation resumes further on, but keeps its system prompt's checkpoint cached for the next one.
        system_prompt_end = sequence.request.shared_tokens // PAGE_TOKENS
        if 0 < system_prompt_end < hit.position:
            for kind in self.kinds[1:]:
                kind.pool.touch(map(sequence.page_hash, reversed(kind.needed_at(system_prompt_end))))

        cached_tokens = hit.position * PAGE_TOKENS
        sequence.row = row
        sequence.checkpoint_positions = self._choose_checkpoint_positions(sequence, hit, system_prompt_end)
        sequence.computed_tokens = sequence.planned_tokens = cached_tokens
        page_tables = tuple(manager.admit(sequence, hit.position) for manager in self.page_managers)
        drafted_pages = takewhile(self.page_managers[_FULL_ATTENTION].pool.drafted.__contains__, page_tables[0])
        sequence.draft_model_tokens = len(list(drafted_pages)) * PAGE_TOKENS
        state, snapshot = self.states.admit(sequence, hit.position) if self.states else (0, None)
        return Admission(row, sequence.request, tuple(sequence.tokens), cached_tokens, page_tables, state, snapshot)

    def find_offloaded_prefix(self, sequence: SequenceState, is_offloaded: CacheLookup) -> dict[int, list[bytes]]:
        """By kind, the hashes to restore so that it resumes further on. The rest of that prefix is evicted last."""

        def is_anywhere(kind_index: int, page_hash: bytes) -> bool:
            return self._is_cached(kind_index, page_hash) or is_offloaded(kind_index, page_hash)

        position = self._find_prefix_cache_hit(sequence, is_anywhere).position
        if position == self._find_prefix_cache_hit(sequence, self._is_cached).position:
            return {}
        offloaded = {}
        for kind_index, kind in enumerate(self.kinds):
            hashes = [sequence.page_hash(index) for index in kind.needed_at(position)]
            kind.pool.touch(hashes)
            offloaded[kind_index] = [page_hash for page_hash in hashes if page_hash not in kind.pool.slot_by_hash]
        return offloaded

    def could_hold(self, sequence: SequenceState) -> bool:
        """Whether all its tokens would have room now, were none of them shared."""
        if not self.page_managers[_FULL_ATTENTION].held:
            return True
        position = len(sequence.tokens) // PAGE_TOKENS
        return all(len(kind.needed_at(position)) <= len(kind.pool.free_slots) for kind in self.kinds)

    def room_tokens(self, sequence: SequenceState) -> int:
        """The most tokens that it can compute in the next step."""
        return min([kind.room_tokens(sequence) for kind in self.kinds])

    def allocate_decode_within_page(self, sequence: SequenceState) -> ScheduledTokens | None:
        """The fast path of `allocate`: a decode that neither begins nor ends a page needs nothing from the pools."""
        request = sequence.request
        start = sequence.planned_tokens
        if not 0 < start % PAGE_TOKENS < PAGE_TOKENS - 1 or start < len(request.prompt):
            return None
        sequence.planned_tokens += 1
        sequence.samples_in_flight += 1
        return ScheduledTokens(sequence.row, start, 1, True, request.top_logprobs)

    def allocate(self, sequence: SequenceState, tokens: int, draft: Draft = _NO_DRAFT) -> ScheduledTokens:
        """Plans its next `tokens` tokens and any draft tokens, and allocates the pages for them."""
        request = sequence.request
        start = sequence.planned_tokens
        samples = tokens == sequence.unplanned_tokens
        sequence.planned_tokens += tokens
        if samples:
            sequence.samples_in_flight += 1
        # Before the draft is counted, since a recurrent state takes it in only once it is accepted.
        snapshot = self.states.allocate_snapshot(sequence) if self.states else None
        sequence.planned_tokens += len(draft.tokens)
        new_pages = []
        for table_index, manager in enumerate(self.page_managers):
            for index, page in manager.allocate(sequence):
                new_pages.append((table_index, index, page))
        scored = request.prompt[start + 1 : start + tokens + 1] if sequence.lacks_prompt_logprobs else ()
        return ScheduledTokens(
            row=sequence.row,
            start=start,
            tokens=tokens,
            samples=samples,
            top_logprobs=request.top_logprobs if samples else None,
            new_pages=tuple(new_pages),
            snapshot=snapshot,
            prompt_logprob_tokens=scored,
            prompt_top_logprobs=request.prompt_logprobs or 0,
            pooling=request.pooling if samples else None,
            draft=draft.tokens,
            draft_model_span=draft.draft_model_span,
        )

    def retire(self, sequence: SequenceState, work: ScheduledTokens) -> None:
        """Counts a step's tokens as computed, and caches the pages and the snapshot that they complete."""
        sequence.samples_in_flight -= work.samples
        self._add_computed_tokens(sequence, work.tokens)
        if self.states and work.snapshot is not None:
            self.states.cache_snapshot(sequence, work.snapshot)
        if work.draft_model_span:
            self._set_draft_model_tokens(sequence, work.draft_model_span.stop)

    def accept_draft_tokens(self, sequence: SequenceState, work: ScheduledTokens, accepted_tokens: int) -> None:
        """After draft verification: keeps the accepted tokens' KV, and rolls back the rejected ones."""
        self._add_computed_tokens(sequence, accepted_tokens)
        sequence.planned_tokens = sequence.computed_tokens
        if self.states:
            self.states.accept_draft_tokens(sequence, accepted_tokens)
        if work.draft_model_span:  # it has computed each of its draft tokens but the last
            self._set_draft_model_tokens(sequence, work.start + min(1 + accepted_tokens, len(work.draft)))

    def take_accepted_drafts(self) -> tuple[AcceptedDraft, ...]:
        return self.states.take_accepted_drafts() if self.states else ()

    def free(self, sequence: SequenceState) -> None:
        """Its full pages stay in the prefix cache, unless they may hold NaNs."""
        for kind in self.kinds:
            kind.free(sequence)
            if sequence.has_nonfinite_logits:
                for index in range(sequence.cacheable_pages):
                    kind.pool.evict_hash(sequence.page_hash(index))

    def _add_computed_tokens(self, sequence: SequenceState, tokens: int) -> None:
        if sequence.computed_tokens % PAGE_TOKENS + tokens < PAGE_TOKENS:  # no page fills up
            sequence.computed_tokens += tokens
            return
        cacheable_before = sequence.cacheable_pages
        sequence.computed_tokens += tokens
        if sequence.cacheable_pages > cacheable_before:
            for manager in self.page_managers:
                manager.cache_full_pages(sequence, cacheable_before)
                manager.free_behind_window(sequence)

    def _set_draft_model_tokens(self, sequence: SequenceState, end: int) -> None:
        manager = self.page_managers[_FULL_ATTENTION]
        completed = slice(sequence.draft_model_tokens // PAGE_TOKENS, end // PAGE_TOKENS)
        manager.pool.drafted.update(manager.held[sequence].pages[completed])
        sequence.draft_model_tokens = end

    def _is_cached(self, kind_index: int, page_hash: bytes) -> bool:
        return page_hash in self.kinds[kind_index].pool.slot_by_hash

    def _find_prefix_cache_hit(self, sequence: SequenceState, is_cached: CacheLookup) -> PrefixCacheHit:
        max_pages = self._max_hit_pages(sequence)
        hit_pages = 0
        while hit_pages < max_pages and is_cached(_FULL_ATTENTION, sequence.page_hash(hit_pages)):
            hit_pages += 1
        for position in range(hit_pages, 0, -1):
            if self._can_resume_at(sequence, position, is_cached):
                return PrefixCacheHit(position, hit_pages)
        return PrefixCacheHit(0, hit_pages)

    def _max_hit_pages(self, sequence: SequenceState) -> int:
        if sequence.lacks_prompt_logprobs:
            return len(sequence.prompt_logprobs) // PAGE_TOKENS
        if not self._enable_prefix_caching:
            return 0
        # The last token is always computed, since its logits are needed.
        return (len(sequence.tokens) - 1) // PAGE_TOKENS

    def _can_resume_at(self, sequence: SequenceState, position: int, is_cached: CacheLookup) -> bool:
        """Given that full attention has all its pages up to there."""
        start = position * PAGE_TOKENS
        if sequence.last_chunk_boundary(start) != start:
            return False
        for kind_index, kind in enumerate(self.kinds[1:], 1):
            for index in reversed(kind.needed_at(position)):
                if not is_cached(kind_index, sequence.page_hash(index)):
                    return False
        return True

    def _choose_checkpoint_positions(
        self, sequence: SequenceState, hit: PrefixCacheHit, system_prompt_end: int
    ) -> list[int]:
        """Where it resumes, and then where later requests are likely to part from it."""
        start = hit.position
        prompt_end = (len(sequence.tokens) - _GENERATION_PROMPT_TOKENS) // PAGE_TOKENS
        min_interval = math.ceil((prompt_end - start) / (self._max_interval_checkpoints + 1))
        interval = max(CHECKPOINT_INTERVAL_PAGES, min_interval)
        at_intervals = range(start + interval, prompt_end - MIN_CHECKPOINT_SPACING, interval)
        positions = [start]
        for position in sorted({system_prompt_end, hit.full_attention_position, prompt_end, *at_intervals}):
            if position >= positions[-1] + MIN_CHECKPOINT_SPACING:
                positions.append(position)
        return positions
