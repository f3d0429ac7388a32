"""Plans steps, and takes in their results.

There are no phases. A sequence has tokens and a count of those computed, and each step spends a budget on closing that
difference. Steps are planned while others are in flight, so a sequence that leaves keeps its row and pages until the
last step that uses them has retired.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from batching.errors import ContextOverflow
from batching.records import (
    NO_TOKEN,
    PAGE_TOKENS,
    Admission,
    Capacity,
    FinishReason,
    Logprobs,
    Request,
    StepPlan,
    StepResult,
    Work,
)
from batching.scheduling.pacing import Pacer
from batching.scheduling.pages import PagePool
from batching.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Output:
    sequence: Sequence
    token: int  # NO_TOKEN has ended the sequence
    logprobs: Logprobs | None
    finish: FinishReason | None


class Scheduler:
    def __init__(self, capacity: Capacity, root: bytes) -> None:
        self.capacity = capacity
        self.pool = PagePool(capacity.pages)
        # Ordered sets, oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.leaving: dict[Sequence, None] = {}  # ended or preempted, with steps in flight
        self.preemptions = 0
        self._root = root
        self._free_rows = list(reversed(range(capacity.rows)))
        self._in_flight: deque[list[tuple[Sequence, Work]]] = deque()
        self._pacer = Pacer()

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._in_flight)

    def add(self, request: Request) -> Sequence:
        context = self.capacity.context_tokens
        ContextOverflow.check(len(request.prompt), context)
        limit = context if request.max_tokens is None else min(context, len(request.prompt) + request.max_tokens)
        sequence = Sequence(request, list(request.prompt), limit, self._root)
        self.waiting[sequence] = None
        return sequence

    def end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            self._evict(sequence)

    def plan(self) -> StepPlan | None:
        """None when nothing can run until a step retires or a request arrives."""
        step: list[tuple[Sequence, Work]] = []
        short_of_pages = False
        for sequence in [sequence for sequence in self.running if sequence.unplanned_tokens == 1]:
            if len(step) == self.capacity.step_tokens:
                break
            if not self._has_room(sequence):
                short_of_pages = True
            elif sequence in self.running:
                step.append((sequence, self._assign(sequence, 1)))

        budget = self.capacity.step_tokens
        if step:
            budget = min(budget, self._pacer.budget_tokens(len(step))) - len(step)
        prompts = deque(sequence for sequence in self.running if sequence.unplanned_tokens > 1)
        admissions = []
        while budget:
            if prompts:
                sequence = prompts.popleft()
            elif self.waiting and not short_of_pages and (admission := self._admit(next(iter(self.waiting)))):
                admissions.append(admission)
                sequence = next(reversed(self.running))
            else:
                break
            work = self._assign(sequence, min(budget, sequence.unplanned_tokens))
            step.append((sequence, work))
            budget -= work.tokens

        if not step:
            return None
        step.sort(key=lambda entry: entry[1].tokens > 1)
        self._in_flight.append(step)
        return StepPlan(tuple(admissions), tuple(work for _, work in step))

    def retire(self, result: StepResult) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        step, outputs = self._in_flight.popleft(), []
        self._pacer.observe(sum(work.tokens for _, work in step), result.elapsed_s)
        for index, ((sequence, work), sampled) in enumerate(zip(step, result.tokens, strict=True)):
            full_pages = sequence.computed_tokens // PAGE_TOKENS
            sequence.computed_tokens += work.tokens
            sequence.samples_in_flight -= work.samples
            # An end is seen one step late, and what that step did is discarded.
            if not sequence.ended:
                for page in range(full_pages, sequence.computed_tokens // PAGE_TOKENS):
                    self.pool.publish(sequence.pages[page], sequence.name_of(page))
                logprobs = result.logprobs.get(index)
                for place, token in enumerate(sampled):
                    outputs.append(
                        Output(sequence, token, (logprobs and logprobs[place]) or None, self._append(sequence, token))
                    )
                    if sequence.ended:
                        break
            if sequence in self.leaving and not sequence.in_flight:
                self._release(sequence)
        return outputs

    def _append(self, sequence: Sequence, token: int) -> FinishReason | None:
        sequence.tokens.append(token)
        if token == NO_TOKEN or token in sequence.request.end_tokens:
            self.end(sequence)
            return "stop"
        if len(sequence.tokens) == sequence.limit_tokens:
            self.end(sequence)
            return "length"
        return None

    def _admit(self, sequence: Sequence) -> Admission | None:
        """A sequence gets pages for all its tokens at once, so only a growing reply can run short."""
        if not self._free_rows or any(not other.ended for other in self.leaving):  # the preempted go first
            return None
        found = self.pool.find(sequence.reusable_names())
        missing = -(-len(sequence.tokens) // PAGE_TOKENS) - len(found)
        # Leave each running sequence a page to grow into, or the newcomer would soon be preempted.
        if missing + sum(page in self.pool.free for page in found) + len(self.running) > len(self.pool.free):
            return None
        self.pool.share(found)
        sequence.pages = found + [self.pool.take() for _ in range(missing)]
        sequence.row = self._free_rows.pop()
        sequence.computed_tokens = sequence.planned_tokens = len(found) * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed_tokens
        del self.waiting[sequence]
        self.running[sequence] = None
        return Admission(
            sequence.row, sequence.request, tuple(sequence.tokens), sequence.computed_tokens, tuple(sequence.pages)
        )

    def _has_room(self, sequence: Sequence) -> bool:
        """Whether its next token has a slot, or can get one. Preempts the youngest sequences to that end."""
        if sequence.planned_tokens < len(sequence.pages) * PAGE_TOKENS:
            return True
        while not self.pool.free and not self.leaving and sequence in self.running:
            self.preemptions += 1
            self._evict(next(reversed(self.running)))
        return bool(self.pool.free) and sequence in self.running

    def _assign(self, sequence: Sequence, tokens: int) -> Work:
        samples, new_page = tokens == sequence.unplanned_tokens, None
        sequence.planned_tokens += tokens
        sequence.samples_in_flight += samples
        if sequence.planned_tokens > len(sequence.pages) * PAGE_TOKENS:
            new_page = len(sequence.pages), self.pool.take()
            sequence.pages.append(new_page[1])
        return Work(sequence.row, tokens, samples, sequence.request.top_logprobs if samples else None, new_page)

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.leaving[sequence] = None
        if not sequence.in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self.leaving[sequence]
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.pages, sequence.row = [], -1
        if not sequence.ended:
            self.waiting[sequence] = None
            self.waiting.move_to_end(sequence, last=False)
