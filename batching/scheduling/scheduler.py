"""Plans steps, and takes in their results.

There are no phases. A sequence has tokens and a count of those computed, and each step spends a budget on closing that
difference. Steps are planned while others are in flight, so a sequence that leaves keeps its row and pages until the
last step that uses them has retired.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from batching.errors import BatchingError, ContextOverflow, InvalidRequest
from batching.scheduling.fairness import Fairness
from batching.scheduling.kv_cache.manager import KVCacheManager
from batching.scheduling.pacing import Pacer
from batching.scheduling.sequence import SequenceState
from batching.scheduling.speculative import Drafter
from batching.types.memory import Capacity
from batching.types.request import FinishReason, Logprobs, Request
from batching.types.step import (
    MOST_STEPWISE_TOKENS,
    NO_TOKEN,
    PAGE_TOKENS,
    Admission,
    ScheduledTokens,
    StepPlan,
    StepResult,
)

_Step = list[tuple[SequenceState, ScheduledTokens]]
# Each halves a step's prompt tokens. After the last, a step has one prompt, which is then to blame if memory runs out.
MOST_SHRINKS = 3


@dataclass(slots=True)
class Output:
    sequence: SequenceState
    token: int  # NO_TOKEN has ended the sequence
    logprobs: Logprobs | None
    finish: FinishReason | None
    vector: bytes = b""
    failure: BatchingError | None = None


class Scheduler:
    def __init__(self, capacity: Capacity, root: bytes, shrinks: int = 0) -> None:
        self.capacity, self.shrinks = capacity, shrinks
        self.cache, self.fairness = KVCacheManager(capacity), Fairness()
        # Ordered sets, oldest first.
        self.waiting: dict[SequenceState, None] = {}
        self.running: dict[SequenceState, None] = {}
        self.leaving: dict[SequenceState, None] = {}  # ended or preempted, with steps in flight
        self.preemptions = 0
        self._root = root
        self._free_rows = list(reversed(range(capacity.rows)))
        self._vacated_rows: list[int] = []
        self._in_flight: deque[tuple[StepPlan, _Step]] = deque()
        self._pacer, self._drafter = Pacer(), Drafter(capacity) if capacity.speculates else None

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._in_flight)

    @property
    def suspect(self) -> SequenceState | None:
        """The last sequence of the oldest step in flight. Without a step, the one whose pages are being restored."""
        return self._in_flight[0][1][-1][0] if self._in_flight else self.fairness.next_waiting()

    def add(self, request: Request, earlier: SequenceState | None = None) -> SequenceState:
        """It goes on from where it had come `earlier`, in another scheduler."""
        context, tokens = self.capacity.context_tokens, list(earlier.tokens if earlier else request.prompt)
        ContextOverflow.check(len(tokens), context)
        if (longest := max(map(len, request.unsplit), default=0)) > self.capacity.step_tokens:
            raise InvalidRequest(
                f"{longest} tokens of the prompt must be computed together, and a step holds "
                f"{self.capacity.step_tokens}. Raise --max-input-len."
            )
        limit = context if request.max_tokens is None else min(context, len(request.prompt) + request.max_tokens)
        sequence = SequenceState(request, tokens, limit, self._root)
        if earlier:
            sequence.cached_tokens, sequence.prompt_logprobs = earlier.cached_tokens, earlier.prompt_logprobs
        self.waiting[sequence] = None
        self.fairness.wait(sequence, ahead=False)
        return sequence

    def end(self, sequence: SequenceState) -> None:
        sequence.ended = True
        self.waiting.pop(sequence, None)
        self.fairness.leave(sequence)
        if sequence in self.running:
            self._evict(sequence)

    def plan(self) -> StepPlan | None:
        """None when nothing can run until a step retires or a request arrives."""
        if self._in_flight and self._in_flight[-1][0].stepwise:  # only its result tells where the next one starts
            return None
        self._displace()
        can_admit = self.waiting and self._free_rows
        drafts = self._drafter.propose(self.running) if self._drafter and not can_admit else None
        if drafts is not None and self._in_flight:
            return None

        step: _Step = []
        most_tokens, short_of_pages = 1 if drafts is None else MOST_STEPWISE_TOKENS, False
        for sequence in [sequence for sequence in self.running if 0 < sequence.unplanned_tokens <= most_tokens]:
            if len(step) == self.capacity.step_tokens:
                break
            if drafts is None and sequence in self.running and (work := self.cache.assign_within_page(sequence)):
                step.append((sequence, work))
            elif room := self._make_room(sequence):
                tokens = min(room, sequence.unplanned_tokens)
                draft = drafts.get(sequence, ())[: room - tokens] if drafts else ()
                step.append((sequence, self.cache.assign(sequence, tokens, draft)))
            else:
                short_of_pages = True
        stepwise = drafts is not None and bool(step)
        if step and self.waiting:
            self.fairness.note_decode()
        admissions = [] if stepwise else self._add_prompts(step, short_of_pages)
        if not step:
            return None
        self.fairness.note_step(sequence for sequence, _ in step)
        step.sort(key=lambda entry: entry[1].tokens > 1)
        vacated, self._vacated_rows = tuple(self._vacated_rows), []
        plan = StepPlan(tuple(admissions), tuple(work for _, work in step), vacated, stepwise)
        self._in_flight.append((plan, step))
        return plan

    def retire(self, result: StepResult) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        (plan, step), outputs = self._in_flight.popleft(), []
        tokens = sum(work.tokens + len(work.draft) for work in plan.work)
        self._pacer.observe(tokens, result.elapsed_s)
        if self._drafter and (plan.stepwise or tokens == len(step)):
            self._drafter.observe(len(step), tokens, result.elapsed_s)
        for index, ((sequence, work), sampled) in enumerate(zip(step, result.tokens, strict=True)):
            if work.scored:  # after a preemption it resumes a little before the last that it had
                sequence.prompt_logprobs[work.start :] = result.prompt_logprobs[index]
            if index in result.failures and sequence.failed_at is None:
                sequence.failed_at = work.start
            self.cache.retire(sequence, work)
            logprobs, extras = result.logprobs.get(index), (result.vectors.get(index, b""), result.failures.get(index))
            for token in sampled:
                if not sequence.ended:  # an end is seen one step late, and what that step did is discarded
                    sequence.is_spoiled = token == NO_TOKEN and index not in result.failures
                    outputs.append(Output(sequence, token, logprobs, self._append(sequence, token), *extras))
            if work.draft:
                self.cache.accept(sequence, len(sampled) - 1)
            if sequence in self.leaving and not sequence.in_flight:
                self._release(sequence)
        return outputs

    def _add_prompts(self, step: _Step, short_of_pages: bool) -> list[Admission]:
        """Fill up a step with prompts, in turn. Each party's that have begun go before its new ones."""
        admissions, streams, budget = [], len(step), self.capacity.step_tokens
        if streams:
            budget = min(budget, self._pacer.budget_tokens(streams)) - streams
        budget = min(budget, max(1, self.capacity.step_tokens >> self.shrinks))
        prompts = [sequence for sequence in self.running if sequence.unplanned_tokens > 1]
        admits = not short_of_pages
        while budget:
            newcomer, admission = self.fairness.next_waiting() if admits else None, None
            if not (
                sequence := min([*prompts, newcomer] if newcomer else prompts, key=self.fairness.turn, default=None)
            ):
                break
            if sequence is not newcomer:
                prompts.remove(sequence)
            elif admission := self._admit(sequence):
                admissions.append(admission)
            else:
                admits = False
                continue
            if sequence.least_tokens > budget:  # it may overdraw the budget, if no other prompt has had any
                if len(step) > streams or streams + sequence.least_tokens > self.capacity.step_tokens:
                    break
                budget = sequence.least_tokens
            # Behind a window a prompt takes pages as it goes. Only the oldest preempts for them, and the others wait.
            if room := self._make_room(sequence, not admissions and sequence is self.fairness.oldest(self.running)):
                start = sequence.planned_tokens
                tokens = sequence.last_break(start + min(budget, sequence.unplanned_tokens, room)) - start
                step.append((sequence, self.cache.assign(sequence, tokens)))
                self.fairness.serve(sequence)
                budget = budget - tokens if self.shrinks < MOST_SHRINKS else 0
            else:
                admits = False
                if admission:  # no plan tells the device of it
                    admissions.pop()
                    self._evict(sequence)
            prompts = [each for each in prompts if each in self.running]
        return admissions

    def _displace(self) -> None:
        """A party that is owed more rows does not wait for them, or for their pages."""
        if self.leaving or not (first := self.fairness.next_waiting()):
            return
        party = self.fairness.party(first)
        if not self.fairness.is_owed(party, 1) or (self._free_rows and self.cache.fits(first)):
            return
        rows, tokens = len(self._free_rows), len(self.cache.tables[0].pool.free) * PAGE_TOKENS
        has_preempted = False
        for count, claimant in enumerate(list(islice(party.waiting, self.capacity.rows)), 1):
            tokens -= len(claimant.tokens)
            while (rows < count or tokens < 0 or not has_preempted) and self.fairness.is_owed(party, count):
                rows, tokens, has_preempted = rows + 1, tokens + len(self._preempt().tokens), True

    def _append(self, sequence: SequenceState, token: int) -> FinishReason | None:
        sequence.tokens.append(token)
        if token == NO_TOKEN or token in sequence.request.end_tokens:
            self.end(sequence)
            return "stop"
        if len(sequence.tokens) == sequence.limit_tokens:
            self.end(sequence)
            return "length"
        return None

    def _admit(self, sequence: SequenceState) -> Admission | None:
        preempted = any(not other.ended for other in self.leaving)  # they go first
        if not self._free_rows or preempted or sequence.restorable:
            return None
        if admission := self.cache.admit(sequence, self._free_rows[-1]):
            self._free_rows.pop()
            if sequence.cached_tokens is None:
                sequence.cached_tokens = admission.computed_tokens
            del self.waiting[sequence]
            self.running[sequence] = None
            self.fairness.run(sequence)
        return admission

    def _make_room(self, sequence: SequenceState, preempt: bool = True) -> int:
        """The tokens that it has room for. If no step in flight will free pages, a preemption must."""
        while sequence in self.running:
            if (room := self.cache.room_tokens(sequence)) >= sequence.least_tokens:
                return room
            if not preempt or self.leaving or sequence.in_flight:
                break
            self._preempt()
        return 0

    def _preempt(self) -> SequenceState:
        self.preemptions += 1
        self._evict(sequence := self.fairness.first_to_yield(self.running))
        return sequence

    def _evict(self, sequence: SequenceState) -> None:
        del self.running[sequence]
        self.fairness.leave(sequence)
        self.leaving[sequence] = None
        if not sequence.in_flight:
            self._release(sequence)

    def _release(self, sequence: SequenceState) -> None:
        del self.leaving[sequence]
        self.cache.release(sequence)
        self._free_rows.append(sequence.row)
        self._vacated_rows.append(sequence.row)
        sequence.row = -1
        if not sequence.ended:
            self.waiting[sequence] = None
            self.fairness.wait(sequence, ahead=True)
