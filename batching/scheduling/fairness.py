"""Whose turn it is. A party is one tenant's work at one priority, and a lower priority number goes first.

Among equals, the party that runs the fewest sequences gets the next row, and prompts take turns step by step.
"""

from collections import OrderedDict
from collections.abc import Iterable, Reversible
from dataclasses import dataclass, field

from batching.scheduling.sequence import SequenceState

# Passed over in this many steps, the oldest background request is overdue, and counts as interactive for some tokens.
PATIENCE_STEPS, OVERDUE_TOKENS = 256, 64
# After this many steps of decode, a party with nothing running takes the place of even another's only request.
TURN_STEPS = 2048
_LAST_PRIORITY = 100  # each step looks at every party, so there must not be one for each request


@dataclass(slots=True, eq=False)
class Party:
    priority: int
    served_at: int
    waiting: OrderedDict[SequenceState, None] = field(default_factory=OrderedDict)
    running: set[SequenceState] = field(default_factory=set)
    shut_out_steps: int = 0

    @property
    def load(self) -> tuple[int, int]:
        return self.priority, len(self.running)


class Fairness:
    def __init__(self) -> None:
        self._parties: dict[tuple[str | None, int], Party] = {}
        self._background: OrderedDict[SequenceState, None] = OrderedDict()  # oldest first
        self._overdue: SequenceState | None = None
        self._overdue_until = self._passed_steps = self._clock = 0

    def party(self, sequence: SequenceState) -> Party:
        if (key := self._key(sequence)) not in self._parties:
            self._parties[key] = Party(key[1], self._clock - 1)  # ahead of the one that was served last
        return self._parties[key]

    def wait(self, sequence: SequenceState, ahead: bool) -> None:
        (waiting := self.party(sequence).waiting)[sequence] = None
        waiting.move_to_end(sequence, last=not ahead)
        if sequence.request.priority:
            self._background[sequence] = None

    def run(self, sequence: SequenceState) -> None:
        self.party(sequence).waiting.pop(sequence, None)
        self.party(sequence).running.add(sequence)
        self.party(sequence).shut_out_steps = 0

    def leave(self, sequence: SequenceState) -> None:
        party = self.party(sequence)
        party.waiting.pop(sequence, None)
        party.running.discard(sequence)
        if not (party.waiting or party.running):
            del self._parties[self._key(sequence)]
        if sequence.ended:
            self._background.pop(sequence, None)

    def next_waiting(self) -> SequenceState | None:
        parties = (party for party in self._parties.values() if party.waiting)
        first = min(parties, key=lambda party: (party.load, party.served_at), default=None)
        return next(iter(first.waiting)) if first else None

    def turn(self, sequence: SequenceState) -> tuple[int, int]:
        """The prompt with the lowest is computed first."""
        return (party := self.party(sequence)).priority, party.served_at

    def serve(self, sequence: SequenceState) -> None:
        self.party(sequence).served_at = self._clock = self._clock + 1

    def is_owed(self, party: Party, rows: int) -> bool:
        """Whether it may take that many more from others."""
        has_turn = party.shut_out_steps >= TURN_STEPS
        return self._heaviest() > (party.priority, len(party.running) + rows - has_turn)

    def note_decode(self) -> None:
        """Steps of prefill alone do not count, or two long prompts could take turns without ever getting a token."""
        for party in self._parties.values():
            if not party.running:
                party.shut_out_steps += 1

    def oldest(self, running: Iterable[SequenceState]) -> SequenceState:
        """Of the first priority."""
        return min(running, key=lambda sequence: self._key(sequence)[1])

    def first_to_yield(self, running: Reversible[SequenceState]) -> SequenceState:
        """The youngest of the heaviest parties. That is never the `oldest`, unless it is alone."""
        heaviest = self._heaviest()
        return next(sequence for sequence in reversed(running) if self.party(sequence).load == heaviest)

    def note_step(self, stepping: Iterable[SequenceState]) -> None:
        if self._overdue:
            if self._overdue.ended or len(self._overdue.tokens) >= self._overdue_until:
                self._regroup(self._overdue, overdue=False)
        elif (oldest := next(iter(self._background), None)) and oldest not in stepping:
            self._passed_steps += 1
            if self._passed_steps == PATIENCE_STEPS:
                self._passed_steps, self._overdue_until = 0, len(oldest.tokens) + OVERDUE_TOKENS
                self._regroup(oldest, overdue=True)

    def _key(self, sequence: SequenceState) -> tuple[str | None, int]:
        request = sequence.request
        return (None, 0) if sequence is self._overdue else (request.tenant, min(request.priority, _LAST_PRIORITY))

    def _heaviest(self) -> tuple[int, int]:
        return max((party.load for party in self._parties.values() if party.running), default=(0, 0))

    def _regroup(self, sequence: SequenceState, overdue: bool) -> None:
        waits, runs = sequence in self.party(sequence).waiting, sequence in self.party(sequence).running
        self.leave(sequence)
        self._overdue = sequence if overdue else None
        if waits:
            self.wait(sequence, ahead=True)
        elif runs:
            self.run(sequence)
