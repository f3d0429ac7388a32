"""A scheduler on a simulated device, which keeps in each cache slot what was computed there."""

from collections import Counter, deque

import pytest

from batching.scheduling.scheduler import Scheduler
from batching.scheduling.sequence import SequenceStatus
from batching.settings import Sampling
from batching.types.memory import Capacity
from batching.types.request import Request
from batching.types.step import MAX_VERIFICATION_TOKENS, MODEL_DRAFT, NO_WINDOW, PAGE_TOKENS, StepResult


def next_token(prefix):
    """After a first token of 3 or 4, the text mostly repeats itself."""
    drawn = hash(tuple(prefix)) % 61
    return prefix[-5] if prefix[0] in (3, 4) and len(prefix) > 5 and drawn % 15 else drawn


def request(prompt, max_tokens=None, end_tokens=(), shared=0, **group):
    fields = {"shared_tokens": shared} | group
    return Request(None, tuple(prompt), Sampling(), 0, max_tokens, frozenset(end_tokens), **fields)


def expected_reply(asked, context):
    tokens = list(asked.prompt)
    while len(tokens) < min(context, len(asked.prompt) + (asked.max_tokens or context)):
        tokens.append(next_token(tokens))
        if tokens[-1] in asked.end_tokens:
            break
    return tokens[len(asked.prompt) :]


class SchedulerHarness:
    """A SchedulerHarness runs a scheduler's plans, and checks its invariants after each."""

    def __init__(self, context=96, step_tokens=32, rows=4, pages=12, elapsed_s=0.0, **kinds):
        self.scheduler = Scheduler(Capacity(context, step_tokens, rows, pages, **kinds), b"root")
        self.replies, self.finishes, self.plans = {}, {}, []
        self.in_flight = deque()
        self.elapsed_s = elapsed_s
        self.draft_pass_s, self.draft_errs_every = 0.0, 4
        self._rows, self._slots, self._states, self._draft_slots = {}, {}, {}, {}

    def add(self, asked):
        sequence = self.scheduler.add_request(asked)
        self.replies[sequence] = []
        return sequence

    def launch(self):
        if plan := self.scheduler.schedule():
            capacity, tokens = self.scheduler.capacity, sum(work.tokens + len(work.draft) for work in plan.work)
            drafts = sum(len(work.draft) for work in plan.work)
            assert 0 < tokens <= capacity.step_tokens and len(plan.work) + drafts <= capacity.logit_rows
            assert not drafts or drafts + sum(work.tokens == 1 for work in plan.work) <= MAX_VERIFICATION_TOKENS
            assert sum(len(work.draft_model_span) for work in plan.work) <= capacity.step_tokens
            assert plan.speculates == any(work.draft or work.draft_model_span for work in plan.work)
            assert not (plan.speculates and self.in_flight)
            assert len({work.row for work in plan.work}) == len(plan.work)
            assert sorted(plan.work, key=lambda work: work.tokens > 1) == list(plan.work)
            self.in_flight.append(plan)
            self.plans.append(plan)
        self.check()
        return plan

    def retire(self):
        plan = self.in_flight.popleft()
        for row in plan.vacated_rows:
            del self._rows[row]
        for each in plan.admissions:
            assert each.row not in self._rows
            tables = [list(table) for table in each.page_tables]
            self._rows[each.row] = {"tokens": list(each.tokens), "tables": tables}
            self._rows[each.row]["state"] = each.state
            if each.snapshot is not None:
                self._states[each.state] = self._states[each.snapshot]
        for each in plan.accepted_drafts:
            row = self._rows[each.row]
            state = self._states[row["state"]]
            if each.snapshot is not None:
                self._states[each.snapshot] = state + row["draft"][: each.snapshot_tokens]
            self._states[row["state"]] = state + row["draft"][: each.tokens]
        passes = max((max(1, len(work.draft)) for work in plan.work if work.draft_model_span), default=0)
        draft_model_s = passes * self.draft_pass_s
        tokens = tuple(map(self._compute, plan.work))
        result = StepResult(tokens, {}, self.elapsed_s + draft_model_s, draft_model_s=draft_model_s)
        for work in plan.work:
            if work.snapshot is not None:
                self._states[work.snapshot] = self._states[self._rows[work.row]["state"]]
        for output in self.scheduler.update_from_output(result):
            assert output.sequence not in self.finishes
            self.replies[output.sequence].append(output.token)
            if output.finish:
                self.finishes[output.sequence] = output.finish
        self.check()

    def drain(self):
        for _ in range(20000):
            if self.scheduler.idle:
                return
            while len(self.in_flight) < 2 and self.launch():
                pass
            assert self.in_flight, "work is left, but nothing can be planned"
            self.retire()
        pytest.fail("the work never ends")

    def answer(self, *arguments, **options):
        """Run one request alone. Returns its tokens, and how many of its prompt the device computed."""
        sequence, before = self.add(request(*arguments, **options)), len(self.plans)
        self.drain()
        computed = sum(work.tokens for plan in self.plans[before:] for work in plan.work)
        return sequence.tokens, computed - len(self.replies[sequence]) + 1

    def _compute(self, work):
        row = self._rows[work.row]
        for table, place, page in work.new_pages:
            assert place == len(row["tables"][table])
            row["tables"][table].append(page)
        start, known = work.start, work.start + work.tokens
        assert known <= len(row["tokens"]) and work.samples == (known == len(row["tokens"]))
        row["draft"] = self._run_draft_model(row, work) if work.draft_model_span else list(work.draft)
        assert MODEL_DRAFT not in row["draft"]
        text = row["tokens"][:known] + row["draft"]
        for table, (pages, window) in enumerate(
            zip(row["tables"], (NO_WINDOW, self.scheduler.capacity.window), strict=False)
        ):
            for position in reversed(range(max(0, start + 1 - window), len(text))):
                slot = table, pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                if position >= start:
                    self._slots[slot] = text[: position + 1]
                assert self._slots[slot] == text[: position + 1], "a sequence reads what another wrote"
        if self.scheduler.capacity.states:
            assert not start or self._states[row["state"]] == row["tokens"][:start], "it has another's state"
            self._states[row["state"]] = text[:known]
        while work.samples and row["tokens"] == text[: len(row["tokens"])]:
            row["tokens"].append(next_token(row["tokens"]))
        return tuple(row["tokens"][known:]) if work.samples else ()

    def _run_draft_model(self, row, work):
        span, text = work.draft_model_span, list(row["tokens"])
        assert span.stop == len(text) if work.draft else span.stop <= len(text)
        for _ in work.draft:
            text.append(next_token(text) + (hash((0, *text)) % self.draft_errs_every == 0))
        if self.scheduler.capacity.draft_model == "head":
            assert len(span) == 1
        else:
            for position in range(span.stop + len(work.draft[1:])):
                slot = row["tables"][0][position // PAGE_TOKENS], position % PAGE_TOKENS
                if position >= span.start:
                    self._draft_slots[slot] = text[: position + 1]
                assert self._draft_slots[slot] == text[: position + 1], "the draft model reads what it has not written"
        return text[len(row["tokens"]) :]

    def check(self):
        scheduler, cache = self.scheduler, self.scheduler.cache
        holders = {*scheduler.running, *scheduler.leaving}
        assert len({sequence.row for sequence in holders}) == len(holders) <= scheduler.capacity.rows
        assert all(sequence.in_flight for sequence in scheduler.leaving)
        assert all(sequence.status is SequenceStatus.WAITING for sequence in scheduler.waiting)
        assert all(sequence.status is SequenceStatus.RUNNING for sequence in scheduler.running)
        assert {each.status for each in scheduler.leaving} <= {SequenceStatus.PREEMPTED, SequenceStatus.FINISHED}
        for kind in cache.kinds:
            assert kind.held.keys() == holders
            cached = set(kind.pool.slot_by_hash.values())
            if kind is cache.states:
                snapshots = [
                    work.snapshot for plan in self.in_flight for work in plan.work if work.snapshot is not None
                ]
                users = Counter(written := [*kind.held.values(), *snapshots])
            else:
                users = Counter(page for held in kind.held.values() for page in held.pages)
                written = [
                    page for each, held in kind.held.items() for page in held.pages[each.cacheable_pages - held.first :]
                ]
            assert kind.pool.ref_counts == [users[slot] for slot in range(len(kind.pool.ref_counts))]
            assert set(kind.pool.free_slots) == set(range(len(kind.pool.ref_counts))) - set(users)
            assert all(users[slot] == 1 and slot not in cached for slot in written), "what is still written is shared"
        for table in cache.page_managers[1:]:
            for sequence, held in table.held.items():
                assert (
                    held.first
                    >= (sequence.cacheable_pages * PAGE_TOKENS + 1 - scheduler.capacity.window) // PAGE_TOKENS
                )
