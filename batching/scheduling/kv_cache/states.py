"""The states of recurrent layers: one for each running sequence, and cached snapshots in the slots that are left.

The device runs steps in order, so a snapshot's slot may be allocated as soon as the copy out of it has been planned.
A `position` lies between two pages of a sequence, and counts the pages before it.
"""

from batching.scheduling.kv_cache.pool import PrefixCachingPool
from batching.scheduling.sequence import SequenceState
from batching.types.step import NO_WINDOW, PAGE_TOKENS, AcceptedDraft

MIN_CHECKPOINT_SPACING = 2  # in pages: a snapshot that is closer to the one before saves too little


class RecurrentStateManager:
    """A RecurrentStateManager gives each sequence a slot for its state, and keeps snapshots in the prefix cache."""

    def __init__(self, slot_count: int) -> None:
        self.pool = PrefixCachingPool(slot_count)
        self.held: dict[SequenceState, int] = {}
        self._rolling_snapshots: dict[SequenceState, bytes] = {}  # the hash of each reply's latest snapshot
        self._accepted_tokens: dict[SequenceState, int] = {}  # draft tokens that its state has yet to take in

    def needed_at(self, position: int) -> range:
        """A snapshot is cached under the hash of the page before it."""
        return range(position - 1, position)

    def can_admit(self, sequence: SequenceState, position: int) -> bool:
        """Rather than evict a system prompt's snapshot, it waits for the slot of one that is in flight."""
        snapshots_in_flight = len(self.pool.ref_counts) - len(self.pool.free_slots) - len(self.held)
        protected = self._protect_system_prompts() if snapshots_in_flight else 0
        return len(self.pool.free_slots) > protected

    def admit(self, sequence: SequenceState, position: int) -> tuple[int, int | None]:
        """Returns its slot, and the snapshot to copy there."""
        self._protect_system_prompts()
        snapshot = None
        if position:
            snapshot_hash = sequence.page_hash(position - 1)
            snapshot = self.pool.slot_by_hash[snapshot_hash]
            self.pool.touch([snapshot_hash])
        slot = self.pool.allocate()
        self.held[sequence] = slot
        return slot, snapshot

    def room_tokens(self, sequence: SequenceState) -> int:
        """A state is only seen between steps, so a prefill chunk must end at each checkpoint position."""
        for position in sequence.checkpoint_positions:
            tokens = position * PAGE_TOKENS - sequence.planned_tokens
            if tokens > 0:
                return tokens
        return NO_WINDOW

    def allocate_snapshot(self, sequence: SequenceState) -> int | None:
        """Returns a slot for its state after the planned tokens, if that state is worth keeping."""
        position, tokens_beyond = divmod(sequence.planned_tokens, PAGE_TOKENS)
        if tokens_beyond:
            return None
        if position not in sequence.checkpoint_positions and not self._roll_snapshot(sequence, position):
            return None
        return self._allocate_unprotected()

    def cache_snapshot(self, sequence: SequenceState, snapshot: int) -> None:
        """Called when the step that wrote the snapshot has retired."""
        position = sequence.cacheable_pages
        if position * PAGE_TOKENS == sequence.computed_tokens:
            self._cache(sequence, snapshot, position)
        self.pool.release([snapshot])

    def accept_draft_tokens(self, sequence: SequenceState, tokens: int) -> None:
        if tokens:
            self._accepted_tokens[sequence] = tokens

    def take_accepted_drafts(self) -> tuple[AcceptedDraft, ...]:
        """For the next plan, once its admissions are chosen. A page that ends within a draft gets its snapshot too."""
        accepted = [self._plan_accepted_draft(*entry) for entry in self._accepted_tokens.items()]
        self._accepted_tokens.clear()
        # Only now, so that no two get one slot. Whatever reads a snapshot comes after this plan has written it.
        self.pool.release([draft.snapshot for draft in accepted if draft.snapshot is not None])
        return tuple(accepted)

    def free(self, sequence: SequenceState) -> None:
        self._rolling_snapshots.pop(sequence, None)
        self._accepted_tokens.pop(sequence, None)
        self.pool.release([self.held.pop(sequence)])

    def _plan_accepted_draft(self, sequence: SequenceState, tokens: int) -> AcceptedDraft:
        position = sequence.cacheable_pages
        tokens_in_page = position * PAGE_TOKENS - (sequence.computed_tokens - tokens)
        snapshot = None
        if tokens_in_page > 0 and self._roll_snapshot(sequence, position):
            snapshot = self._allocate_unprotected()
        if snapshot is None:
            return AcceptedDraft(sequence.row, tokens)
        self._cache(sequence, snapshot, position)
        return AcceptedDraft(sequence.row, tokens, snapshot, tokens_in_page)

    def _allocate_unprotected(self) -> int | None:
        protected = self._protect_system_prompts()
        return self.pool.allocate() if len(self.pool.free_slots) > protected else None

    def _cache(self, sequence: SequenceState, snapshot: int, position: int) -> None:
        snapshot_hash = sequence.page_hash(position - 1)
        self.pool.cache(snapshot, snapshot_hash)
        if position not in sequence.checkpoint_positions:
            self._rolling_snapshots[sequence] = snapshot_hash

    def _protect_system_prompts(self) -> int:
        """Makes the snapshots after the running sequences' system prompts the last to be evicted, and counts them."""
        hashes = set()
        for sequence in self.held:
            if position := sequence.request.shared_tokens // PAGE_TOKENS:
                hashes.add(sequence.page_hash(position - 1))
        cached_hashes = hashes & self.pool.slot_by_hash.keys()
        self.pool.touch(cached_hashes)
        return len(cached_hashes)

    def _roll_snapshot(self, sequence: SequenceState, position: int) -> bool:
        """Returns whether a reply takes a snapshot here, and if so evicts its previous one.

        Nobody knows where a reply will end, so one snapshot follows it from page to page, if slots are plenty.
        """
        is_too_close = position < sequence.checkpoint_positions[-1] + MIN_CHECKPOINT_SPACING
        is_in_prefill = sequence.planned_tokens < len(sequence.tokens)
        if is_too_close or is_in_prefill:
            return False
        previous_hash = self._rolling_snapshots.pop(sequence, None)
        if previous_hash is not None and previous_hash in self.pool.slot_by_hash:
            self.pool.evict_hash(previous_hash)
            return True
        return len(self.pool.free_slots) > 2 * len(self.held)
