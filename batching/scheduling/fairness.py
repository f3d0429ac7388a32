"""The scheduling policy: who is admitted next, whose prefill goes first, and who is preempted.

A group is one tenant's work at one priority, and a lower priority number goes first. Among equals, the group that runs
the fewest sequences gets the next row, and prefills go round robin, step by step.
"""

from collections import OrderedDict
from collections.abc import Iterable, Reversible
from dataclasses import dataclass, field

from batching.scheduling.sequence import SequenceState, SequenceStatus

# Passed over in this many steps, the oldest background request is promoted: it counts as interactive for some tokens.
PROMOTION_STEPS = 256
PROMOTED_TOKENS = 64
# After this many decode steps, a group with nothing running preempts even another's only request.
TIME_SLICE_STEPS = 2048
_LAST_PRIORITY = 100  # each step looks at every group, so there must not be one for each request

_GroupKey = tuple[str | None, int]  # a tenant and a priority
_PROMOTED_GROUP: _GroupKey = (None, 0)


@dataclass(slots=True, eq=False)
class FairShareGroup:
    """A FairShareGroup holds the waiting and the running sequences of one tenant at one priority."""

    priority: int
    last_prefill: int  # by the policy's count of prefill chunks
    waiting: OrderedDict[SequenceState, None] = field(default_factory=OrderedDict)
    running: set[SequenceState] = field(default_factory=set)
    starved_steps: int = 0

    @property
    def load(self) -> tuple[int, int]:
        """The group with the lowest is admitted first, and the one with the highest is preempted first."""
        return self.priority, len(self.running)


class FairSharePolicy:
    """A FairSharePolicy shares a scheduler's rows and prefill tokens among tenants and priorities."""

    def __init__(self) -> None:
        self._groups: dict[_GroupKey, FairShareGroup] = {}
        self._prefill_count = 0
        self._background: OrderedDict[SequenceState, None] = OrderedDict()  # oldest first
        self._passed_over_steps = 0  # of the oldest background sequence
        self._promoted: SequenceState | None = None
        self._promoted_until_tokens = 0

    @property
    def is_empty(self) -> bool:
        return not (self._groups or self._background)

    def group_of(self, sequence: SequenceState) -> FairShareGroup:
        key = self._group_key(sequence)
        if key not in self._groups:
            _, priority = key
            self._groups[key] = FairShareGroup(priority, self._prefill_count - 1)  # ahead of the one served last
        return self._groups[key]

    def add_waiting(self, sequence: SequenceState, at_front: bool) -> None:
        waiting = self.group_of(sequence).waiting
        waiting[sequence] = None
        waiting.move_to_end(sequence, last=not at_front)
        if sequence.request.priority:
            self._background[sequence] = None

    def add_running(self, sequence: SequenceState) -> None:
        group = self.group_of(sequence)
        group.waiting.pop(sequence, None)
        group.running.add(sequence)
        group.starved_steps = 0

    def remove(self, sequence: SequenceState) -> None:
        group = self.group_of(sequence)
        group.waiting.pop(sequence, None)
        group.running.discard(sequence)
        if not (group.waiting or group.running):
            del self._groups[self._group_key(sequence)]
        if sequence.status is SequenceStatus.FINISHED:
            self._background.pop(sequence, None)

    def next_waiting(self) -> SequenceState | None:
        """The sequence to admit next."""
        groups = [group for group in self._groups.values() if group.waiting]
        if not groups:
            return None
        first_group = min(groups, key=lambda group: (group.load, group.last_prefill))
        return next(iter(first_group.waiting))

    def prefill_order(self, sequence: SequenceState) -> tuple[int, int]:
        """The sequence with the lowest is prefilled first."""
        group = self.group_of(sequence)
        return group.priority, group.last_prefill

    def record_prefill(self, sequence: SequenceState) -> None:
        self.group_of(sequence).last_prefill = self._prefill_count + 1
        self._prefill_count += 1

    def record_decode_step(self) -> None:
        """Steps of prefill alone do not count, or two long prompts could alternate without ever getting a token."""
        for group in self._groups.values():
            if not group.running:
                group.starved_steps += 1

    def is_owed(self, group: FairShareGroup, rows: int) -> bool:
        """Whether it may take that many more rows from other groups."""
        running_after = len(group.running) + rows
        if group.starved_steps >= TIME_SLICE_STEPS:
            running_after -= 1
        return self._highest_load() > (group.priority, running_after)

    def oldest(self, running: Iterable[SequenceState]) -> SequenceState:
        """The oldest sequence of the first priority."""
        return min(running, key=lambda sequence: self._group_key(sequence)[1])

    def preemption_victim(self, running: Reversible[SequenceState]) -> SequenceState:
        """The youngest sequence of the groups with the highest load. That is never the `oldest`, unless it is alone."""
        highest_load = self._highest_load()
        return next(sequence for sequence in reversed(running) if self.group_of(sequence).load == highest_load)

    def age_background_work(self, scheduled: Iterable[SequenceState]) -> None:
        """Called for each step. It promotes a background sequence now and then, so that none starves."""
        if promoted := self._promoted:
            if promoted.status is SequenceStatus.FINISHED or len(promoted.tokens) >= self._promoted_until_tokens:
                self._set_promoted(promoted, False)
            return
        oldest = next(iter(self._background), None)
        if oldest is None or oldest in scheduled:
            return
        self._passed_over_steps += 1
        if self._passed_over_steps == PROMOTION_STEPS:
            self._passed_over_steps = 0
            self._promoted_until_tokens = len(oldest.tokens) + PROMOTED_TOKENS
            self._set_promoted(oldest, True)

    def _set_promoted(self, sequence: SequenceState, is_promoted: bool) -> None:
        """Moves it into or out of the promoted group."""
        old_group = self.group_of(sequence)
        was_waiting = sequence in old_group.waiting
        was_running = sequence in old_group.running
        self.remove(sequence)
        self._promoted = sequence if is_promoted else None
        if was_waiting:
            self.add_waiting(sequence, at_front=True)
        elif was_running:
            self.add_running(sequence)

    def _group_key(self, sequence: SequenceState) -> _GroupKey:
        if sequence is self._promoted:
            return _PROMOTED_GROUP
        return sequence.request.tenant, min(sequence.request.priority, _LAST_PRIORITY)

    def _highest_load(self) -> tuple[int, int]:
        return max((group.load for group in self._groups.values() if group.running), default=(0, 0))
