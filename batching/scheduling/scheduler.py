"""Continuous batching: plans each step, and takes in its result.

There are no phases. A sequence has tokens and a count of those computed, and each step spends a token budget on closing
that difference. A difference of one token is a decode, and a larger one is a prefill, which is cut into chunks that fit
the budget. A preempted sequence is prefilled again, from wherever the prefix cache lets it resume.

Steps are planned while others are in flight, so a sequence that stops running keeps its row and pages until the last
step that uses them has retired.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from batching.errors import BatchingError, ContextOverflow, InvalidRequest
from batching.scheduling.fairness import FairSharePolicy
from batching.scheduling.kv_cache.manager import KVCacheManager
from batching.scheduling.sequence import NO_ROW, SequenceState, SequenceStatus
from batching.scheduling.speculative.policy import Draft, Drafts, SpeculativeDecodingPolicy
from batching.scheduling.token_budget import TokenBudget
from batching.types.memory import Capacity
from batching.types.request import FinishReason, Logprobs, Request
from batching.types.step import NO_TOKEN, Admission, ScheduledTokens, StepPlan, StepResult

# Each halves a step's prefill tokens. After the last, a step has one prefill, which is to blame if memory runs out.
MAX_PREFILL_HALVINGS = 3

_Scheduled = list[tuple[SequenceState, ScheduledTokens]]


class _InFlightStep(NamedTuple):
    """An _InFlightStep is a plan that has not retired yet, with the sequence that each part of its work is for."""

    plan: StepPlan
    scheduled: _Scheduled


@dataclass(slots=True)
class SampledToken:
    """A SampledToken is one new token of a sequence, with all that is reported along with it."""

    sequence: SequenceState
    token: int  # NO_TOKEN has ended the sequence
    logprobs: Logprobs | None
    finish: FinishReason | None
    vector: bytes = b""
    failure: BatchingError | None = None
    # Only on the last token that a draft has given the sequence:
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0


class Scheduler:
    """A Scheduler decides which tokens of which sequences one model computes in each step."""

    def __init__(self, capacity: Capacity, cache_root: bytes, prefill_halvings: int = 0) -> None:
        self.capacity = capacity
        self.prefill_halvings = prefill_halvings
        self.cache = KVCacheManager(capacity)
        self.fairness = FairSharePolicy()
        # Ordered sets, oldest first.
        self.waiting: dict[SequenceState, None] = {}
        self.running: dict[SequenceState, None] = {}
        self.leaving: dict[SequenceState, None] = {}  # finished or preempted, with steps in flight
        self.preemptions = 0
        self._cache_root = cache_root
        self._free_rows = list(reversed(range(capacity.rows)))
        self._vacated_rows: list[int] = []
        self._in_flight: deque[_InFlightStep] = deque()
        self._token_budget = TokenBudget()
        self._speculation = SpeculativeDecodingPolicy(capacity) if capacity.speculates else None

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._in_flight)

    @property
    def out_of_memory_suspect(self) -> SequenceState | None:
        """The sequence to blame if memory runs out.

        That is the last of the oldest step in flight or, without a step, the one whose pages are being restored.
        """
        if not self._in_flight:
            return self.fairness.next_waiting()
        sequence, _ = self._in_flight[0].scheduled[-1]
        return sequence

    def add_request(self, request: Request, earlier: SequenceState | None = None) -> SequenceState:
        """Queues a request. It goes on from where it had come `earlier`, in another scheduler."""
        tokens = list(earlier.tokens if earlier else request.prompt)
        ContextOverflow.check(len(tokens), self.capacity.context_tokens)
        longest_unsplit = max(map(len, request.bidirectional_spans), default=0)
        if longest_unsplit > self.capacity.step_tokens:
            raise InvalidRequest(
                f"{longest_unsplit} tokens of the prompt must be computed together, and a step holds "
                f"{self.capacity.step_tokens}. Raise --max-input-len."
            )
        limit_tokens = self.capacity.context_tokens
        if request.max_tokens is not None:
            limit_tokens = min(limit_tokens, len(request.prompt) + request.max_tokens)
        sequence = SequenceState(request, tokens, limit_tokens, self._cache_root)
        if earlier:
            sequence.cached_tokens = earlier.cached_tokens
            sequence.prompt_logprobs = earlier.prompt_logprobs
        self.waiting[sequence] = None
        self.fairness.add_waiting(sequence, at_front=False)
        return sequence

    def finish_request(self, sequence: SequenceState) -> None:
        """Finishes or aborts a sequence, whatever its status."""
        sequence.status = SequenceStatus.FINISHED
        self.waiting.pop(sequence, None)
        self.fairness.remove(sequence)
        if sequence in self.running:
            self._stop_running(sequence)

    def preempt(self, sequence: SequenceState) -> None:
        """Sends a running sequence back to the front of the queue. Its full pages stay in the prefix cache."""
        self.preemptions += 1
        sequence.status = SequenceStatus.PREEMPTED
        self._stop_running(sequence)

    def schedule(self) -> StepPlan | None:
        """Schedules the next step. Returns None when nothing can run until a step retires or a request arrives."""
        # Only the result of a step that speculates tells where the next one starts.
        if self._in_flight and self._in_flight[-1].plan.speculates:
            return None
        self._preempt_for_fair_share()
        drafts = self._propose_drafts()
        if drafts and self._in_flight:  # and a draft follows the newest token
            return None

        scheduled: _Scheduled = []
        all_had_pages = self._schedule_decodes(scheduled, drafts)
        if scheduled and self.waiting:
            self.fairness.record_decode_step()
        admissions = self._schedule_chunked_prefills(scheduled, may_admit=all_had_pages)
        if not scheduled:
            return None

        self.fairness.age_background_work(sequence for sequence, _ in scheduled)
        scheduled.sort(key=lambda entry: entry[1].tokens > 1)  # single tokens first
        all_work = tuple([work for _, work in scheduled])
        speculates = bool(drafts) and any(work.draft or work.draft_model_span for work in all_work)
        accepted_drafts = self.cache.take_accepted_drafts()
        plan = StepPlan(tuple(admissions), all_work, tuple(self._vacated_rows), speculates, accepted_drafts)
        self._vacated_rows.clear()
        self._in_flight.append(_InFlightStep(plan, scheduled))
        return plan

    def update_from_output(self, result: StepResult) -> list[SampledToken]:
        """Updates the sequences from the result of the oldest step in flight."""
        plan, scheduled = self._in_flight.popleft()
        self._observe_step_time(plan, result)
        outputs: list[SampledToken] = []
        for index, ((sequence, work), sampled) in enumerate(zip(scheduled, result.tokens, strict=True)):
            if work.prompt_logprob_tokens:  # after a preemption it resumes a little before the last logprob that it had
                sequence.prompt_logprobs[work.start :] = result.prompt_logprobs[index]
            failure = result.failures.get(index)
            if failure is not None and sequence.invalid_from is None:
                sequence.invalid_from = work.start
            self.cache.retire(sequence, work)
            first_output = len(outputs)
            for number, token in enumerate(sampled):
                if sequence.status is SequenceStatus.FINISHED:
                    break  # an end is seen one step late, and what that step sampled is discarded
                sequence.has_nonfinite_logits = token == NO_TOKEN and failure is None
                finish = self._append_token(sequence, token)
                logprobs = result.logprobs[index][number] if index in result.logprobs else None
                vector = result.embeddings.get(index, b"")
                outputs.append(SampledToken(sequence, token, logprobs, finish, vector, failure))
            if work.draft:
                self._retire_draft(sequence, work, len(sampled) - 1, outputs[first_output:])
            if sequence in self.leaving and not sequence.in_flight:
                self._free(sequence)
        return outputs

    def _retire_draft(
        self, sequence: SequenceState, work: ScheduledTokens, accepted: int, outputs: list[SampledToken]
    ) -> None:
        assert self._speculation
        self.cache.accept_draft_tokens(sequence, work, accepted)
        if outputs:
            self._speculation.observe_draft(sequence, work.draft, accepted)
            in_reply = min(accepted, len(outputs))  # the others came after its end
            outputs[-1].accepted_draft_tokens = in_reply
            outputs[-1].rejected_draft_tokens = len(work.draft) - in_reply

    def _propose_drafts(self) -> Drafts:
        if not self._speculation:
            return {}
        admissible = min(len(self.waiting), self.capacity.rows - len(self.running))
        return self._speculation.propose(self.running, admissible)

    def _schedule_decodes(self, scheduled: _Scheduled, drafts: Drafts) -> bool:
        """Schedules each sequence that has one token to compute, with any draft. Returns whether all had the pages."""
        all_had_pages = True
        for sequence in [sequence for sequence in self.running if sequence.unplanned_tokens == 1]:
            if len(scheduled) == self.capacity.step_tokens:
                break
            is_plain = sequence in self.running and sequence not in drafts  # an earlier one may have preempted it
            work = self.cache.allocate_decode_within_page(sequence) if is_plain else None
            if work:
                scheduled.append((sequence, work))
            elif room_tokens := self._preempt_until_room(sequence):
                tokens, span = drafts.get(sequence, Draft())
                scheduled.append((sequence, self.cache.allocate(sequence, 1, Draft(tokens[: room_tokens - 1], span))))
            else:
                all_had_pages = False
        return all_had_pages

    def _schedule_chunked_prefills(self, scheduled: _Scheduled, may_admit: bool) -> list[Admission]:
        """Fills the rest of a step with chunks of prompts. In each group, those that have begun go before new ones."""
        admissions: list[Admission] = []
        decodes = len(scheduled)
        decode_tokens = decodes + sum([len(work.draft) for _, work in scheduled])
        budget = self._prefill_budget(decode_tokens)
        prefilling = [sequence for sequence in self.running if sequence.unplanned_tokens > 1]
        while budget:
            next_waiting = self.fairness.next_waiting() if may_admit else None
            candidates = [*prefilling, next_waiting] if next_waiting else prefilling
            if not candidates:
                break
            sequence = min(candidates, key=self.fairness.prefill_order)
            is_new = sequence is next_waiting
            if not is_new:
                prefilling.remove(sequence)
            elif admission := self._admit(sequence):
                admissions.append(admission)
            else:
                may_admit = False
                continue

            min_tokens = sequence.min_chunk_tokens
            if min_tokens > budget:  # only a step's first prefill may overdraw the budget
                is_first_prefill = len(scheduled) == decodes
                if not is_first_prefill or decode_tokens + min_tokens > self.capacity.step_tokens:
                    break
                budget = min_tokens

            # With a sliding window a prefill takes pages as it goes. Only the oldest preempts for them; others wait.
            may_preempt = not admissions and sequence is self.fairness.oldest(self.running)
            if room_tokens := self._preempt_until_room(sequence, may_preempt):
                chunk = self._allocate_prefill_chunk(sequence, min(budget, room_tokens))
                scheduled.append((sequence, chunk))
                self.fairness.record_prefill(sequence)
                budget -= chunk.tokens
                if self.prefill_halvings >= MAX_PREFILL_HALVINGS:
                    break
            else:
                may_admit = False
                if is_new:  # undo its admission, of which no plan tells the device
                    admissions.pop()
                    self._stop_running(sequence)
            prefilling = [other for other in prefilling if other in self.running]
        return admissions

    def _prefill_budget(self, decode_tokens: int) -> int:
        budget = self.capacity.step_tokens
        if decode_tokens:
            budget = min(budget, self._token_budget.step_tokens(decode_tokens)) - decode_tokens
        shrunk_budget = max(1, self.capacity.step_tokens >> self.prefill_halvings)
        return min(budget, shrunk_budget)

    def _allocate_prefill_chunk(self, sequence: SequenceState, max_tokens: int) -> ScheduledTokens:
        start = sequence.planned_tokens
        end = sequence.last_chunk_boundary(start + min(max_tokens, sequence.unplanned_tokens))
        return self.cache.allocate(sequence, end - start)

    def _admit(self, sequence: SequenceState) -> Admission | None:
        """Gives a waiting sequence a row and its pages, if there are enough."""
        if not self._free_rows or sequence.status is SequenceStatus.WAITING_FOR_RESTORE:
            return None
        if any(other.status is SequenceStatus.PREEMPTED for other in self.leaving):  # they go first
            return None
        admission = self.cache.admit(sequence, self._free_rows[-1])
        if not admission:
            return None
        self._free_rows.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = admission.computed_tokens
        sequence.status = SequenceStatus.RUNNING
        del self.waiting[sequence]
        self.running[sequence] = None
        self.fairness.add_running(sequence)
        return admission

    def _preempt_until_room(self, sequence: SequenceState, may_preempt: bool = True) -> int:
        """Returns the tokens that it has pages for, or 0 if it must wait or has itself been preempted."""
        while sequence in self.running:
            room_tokens = self.cache.room_tokens(sequence)
            if room_tokens >= sequence.min_chunk_tokens:
                return room_tokens
            pages_may_come_free = self.leaving or sequence.in_flight
            if pages_may_come_free or not may_preempt:
                break
            self.preempt(self.fairness.preemption_victim(self.running))
        return 0

    def _preempt_for_fair_share(self) -> None:
        """A group that is owed more rows does not wait for them, or for their pages."""
        if self.leaving:
            return
        next_waiting = self.fairness.next_waiting()
        if not next_waiting:
            return
        group = self.fairness.group_of(next_waiting)
        if not self.fairness.is_owed(group, 1):
            return
        if self._free_rows and self.cache.can_admit(next_waiting):
            return

        free_rows = len(self._free_rows)
        free_tokens = self.cache.free_tokens
        has_preempted = False
        claimants = list(islice(group.waiting, self.capacity.rows))
        for wanted_rows, claimant in enumerate(claimants, 1):
            free_tokens -= len(claimant.tokens)
            while self.fairness.is_owed(group, wanted_rows):
                if has_preempted and free_rows >= wanted_rows and free_tokens >= 0:
                    break
                victim = self.fairness.preemption_victim(self.running)
                self.preempt(victim)
                free_rows += 1
                free_tokens += len(victim.tokens)
                has_preempted = True

    def _observe_step_time(self, plan: StepPlan, result: StepResult) -> None:
        tokens = sum([work.tokens + len(work.draft) for work in plan.work])
        self._token_budget.observe(tokens, result.elapsed_s - result.draft_model_s)
        if self._speculation:
            self._speculation.observe_step(plan, result)

    def _append_token(self, sequence: SequenceState, token: int) -> FinishReason | None:
        sequence.tokens.append(token)
        if token == NO_TOKEN or token in sequence.request.end_tokens:
            self.finish_request(sequence)
            return "stop"
        if len(sequence.tokens) == sequence.limit_tokens:
            self.finish_request(sequence)
            return "length"
        return None

    def _stop_running(self, sequence: SequenceState) -> None:
        del self.running[sequence]
        self.fairness.remove(sequence)
        self.leaving[sequence] = None
        if not sequence.in_flight:
            self._free(sequence)

    def _free(self, sequence: SequenceState) -> None:
        """Takes back its row and pages. Unless it has finished, it is the next of its group to be admitted."""
        del self.leaving[sequence]
        self.cache.free(sequence)
        if self._speculation:
            self._speculation.forget(sequence)
        self._free_rows.append(sequence.row)
        self._vacated_rows.append(sequence.row)
        sequence.row = NO_ROW
        if sequence.status is not SequenceStatus.FINISHED:
            sequence.status = SequenceStatus.WAITING
            self.waiting[sequence] = None
            self.fairness.add_waiting(sequence, at_front=True)
