"""The scheduler against an imaginary device, which keeps in each cache slot the whole prefix that produced it."""

import random
from collections import Counter, deque

import pytest

from batching.errors import ContextOverflow
from batching.scheduling.kv_cache.pool import Pool
from batching.scheduling.pacing import Pacer
from batching.scheduling.scheduler import Scheduler
from batching.settings import Sampling
from batching.types.memory import Capacity
from batching.types.request import Request
from batching.types.step import NO_WINDOW, PAGE_TOKENS, StepResult
from tests.support.direct import holds_nothing

END = 0


def next_token(prefix):
    """After a first token of 3 or 4, the text mostly repeats itself."""
    drawn = hash(tuple(prefix)) % 61
    return prefix[-5] if prefix[0] in (3, 4) and len(prefix) > 5 and drawn % 15 else drawn


def request(prompt, max_tokens=None, end_tokens=(), shared=0, **party):
    fields = {"shared_tokens": shared} | party
    return Request(None, tuple(prompt), Sampling(), 0, max_tokens, frozenset(end_tokens), **fields)


def expected_reply(asked, context):
    tokens = list(asked.prompt)
    while len(tokens) < min(context, len(asked.prompt) + (asked.max_tokens or context)):
        tokens.append(next_token(tokens))
        if tokens[-1] in asked.end_tokens:
            break
    return tokens[len(asked.prompt) :]


class Bench:
    def __init__(self, context=96, step_tokens=32, rows=4, pages=12, elapsed_s=0.0, **kinds):
        self.scheduler = Scheduler(Capacity(context, step_tokens, rows, pages, **kinds), b"root")
        self.replies, self.finishes, self.plans = {}, {}, []
        self.in_flight = deque()
        self._elapsed_s = elapsed_s
        self._rows, self._slots, self._states = {}, {}, {}

    def add(self, asked):
        sequence = self.scheduler.add(asked)
        self.replies[sequence] = []
        return sequence

    def launch(self):
        if plan := self.scheduler.plan():
            capacity, tokens = self.scheduler.capacity, sum(work.tokens + len(work.draft) for work in plan.work)
            assert 0 < tokens <= (capacity.logit_rows if plan.stepwise else capacity.step_tokens)
            assert not (plan.stepwise and self.in_flight)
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
        result = StepResult(tuple(map(self._compute, plan.work)), {}, self._elapsed_s)
        for work in plan.work:
            if work.snapshot is not None:
                self._states[work.snapshot] = self._states[self._rows[work.row]["state"]]
        for output in self.scheduler.retire(result):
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
        text = [*row["tokens"][:known], *work.draft]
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

    def check(self):
        scheduler, cache = self.scheduler, self.scheduler.cache
        holders = {*scheduler.running, *scheduler.leaving}
        assert len({sequence.row for sequence in holders}) == len(holders) <= scheduler.capacity.rows
        assert all(sequence.in_flight for sequence in scheduler.leaving)
        for kind in cache.kinds:
            assert kind.held.keys() == holders
            named = set(kind.pool.by_name.values())
            if kind is cache.states:
                snapshots = [
                    work.snapshot for plan in self.in_flight for work in plan.work if work.snapshot is not None
                ]
                users = Counter(written := [*kind.held.values(), *snapshots])
            else:
                users = Counter(page for held in kind.held.values() for page in held.pages)
                written = [
                    page for each, held in kind.held.items() for page in held.pages[each.settled_pages - held.first :]
                ]
            assert kind.pool.users == [users[slot] for slot in range(len(kind.pool.users))]
            assert set(kind.pool.free) == set(range(len(kind.pool.users))) - set(users)
            assert all(users[slot] == 1 and slot not in named for slot in written), "what is still written is shared"
        for table in cache.tables[1:]:
            for sequence, held in table.held.items():
                assert (
                    held.first >= (sequence.settled_pages * PAGE_TOKENS + 1 - scheduler.capacity.window) // PAGE_TOKENS
                )


KINDS = {
    "full": lambda dice: {},
    "windowed": lambda dice: {"window": dice.choice([5, 16, 17, 24]), "window_pages": dice.choice([4, 8, 30])},
    "recurrent": lambda dice: {"states": dice.choice([1, 2, 4, 20])},
    "both": lambda dice: KINDS["windowed"](dice) | KINDS["recurrent"](dice),
}


def random_history(seed, kinds):
    dice = random.Random(seed)
    sizes = {"step_tokens": [1, 7, 32, 200], "rows": [1, 3, 8], "pages": [6, 8, 12, 40]}
    sizes["speculates"] = [False, True]
    bench = Bench(**{name: dice.choice(options) for name, options in sizes.items()}, **KINDS[kinds](dice))
    stems = [[dice.randrange(1, 5) for _ in range(95)] for _ in range(2)]
    canceled = set()
    for _ in range(300):
        action = dice.random()
        if action < 0.08:
            prompt = dice.choice(stems)[: dice.choice([1, 15, 16, 17, 32, 33, 70, 94])] + [9] * dice.randrange(2)
            party = {"tenant": dice.choice("aab"), "priority": dice.choice([0, 0, 1, 2])} if seed % 2 else {}
            limits = dice.choice([1, 2, 17, 50, None]), dice.choice([(), (END,)])
            bench.add(request(prompt, *limits, len(prompt) // 2, **party))
        elif action < 0.10 and bench.replies:
            sequence = dice.choice(list(bench.replies))
            canceled.add(sequence)
            bench.scheduler.end(sequence)
            bench.check()
        elif action < 0.6 and len(bench.in_flight) < 3:
            bench.launch()
        elif bench.in_flight:
            bench.retire()
    bench.drain()
    return bench, canceled


@pytest.mark.parametrize("kinds", KINDS)
def test_any_history_leaks_no_page_shares_none_wrongly_and_ends_every_request(kinds, monkeypatch):
    monkeypatch.setattr("batching.scheduling.fairness.PATIENCE_STEPS", 9)
    monkeypatch.setattr("batching.scheduling.fairness.OVERDUE_TOKENS", 5)
    preemptions = hits = drafts = 0
    for seed in range(50):
        bench, canceled = random_history(seed, kinds)
        assert holds_nothing(bench.scheduler)
        assert not (bench.scheduler.fairness._parties or bench.scheduler.fairness._background)
        for sequence, reply in bench.replies.items():
            expected = expected_reply(sequence.request, 96)
            assert reply == (expected[: len(reply)] if sequence in canceled else expected), seed
            assert sequence in canceled or sequence in bench.finishes
            hits += bool(sequence.cached_tokens)
        preemptions += bench.scheduler.preemptions
        drafts += sum(bool(work.draft) for plan in bench.plans for work in plan.work)
    assert preemptions > 10 and hits > 50 and drafts > 30, "these histories must reach the hard cases"


@pytest.mark.parametrize("kinds", [{}, {"states": 4}])
def test_text_that_repeats_takes_fewer_steps_and_other_text_gets_no_draft(kinds):
    def plans(first_token):
        bench = Bench(context=400, pages=30, speculates=True, **kinds)
        sequence = bench.add(asked := request([first_token, 1, 2, 5, 6, 7], 300))
        bench.drain()
        assert bench.replies[sequence] == expected_reply(asked, 400)
        return bench.plans

    assert len(plans(3)) < 200
    assert not any(plan.stepwise for plan in plans(8))


def test_drafts_shrink_when_they_prove_slow_or_the_load_rises():
    def drafted(streams, draft_step_s):
        bench = Bench(context=400, rows=16, pages=400, speculates=True)
        for number in range(streams):
            bench.add(request([3, 1, 2, 5, 6, 10 + number], 300))
        while not bench.scheduler.idle:
            bench._elapsed_s = draft_step_s if bench.launch().stepwise else 1.0
            bench.retire()
        return sum(len(work.draft) for plan in bench.plans for work in plan.work) / streams

    assert drafted(1, 1.1) > 2 * max(drafted(1, 9.0), drafted(16, 1.1))


def test_a_long_prompt_runs_in_chunks_beside_a_stream():
    bench = Bench()
    bench.add(request([1], 50))
    bench.launch()
    bench.add(request(range(70), 1))
    assert [[work.tokens for work in bench.launch().work] for _ in range(3)] == [[1, 31], [1, 31], [1, 8]]


def test_no_step_is_spent_past_max_tokens():
    bench = Bench()
    bench.add(request([1, 2, 3], 4))
    bench.drain()
    assert len(bench.plans) == 4


def test_a_follow_up_reuses_the_pages_of_prompt_and_reply():
    bench = Bench()
    first = bench.add(request(range(20), 30))
    bench.drain()
    second = bench.add(request([*first.tokens, 5], 1))
    bench.drain()
    assert second.cached_tokens == 48
    assert bench.plans[-1].work[0].tokens == 3


def test_a_prompt_that_fills_the_context_is_refused():
    with pytest.raises(ContextOverflow):
        Bench().add(request(range(96)))


def test_nameless_pages_are_reused_first_and_then_the_oldest_tail():
    pool = Pool(5)
    first, second = [pool.take() for _ in range(2)], [pool.take() for _ in range(3)]
    for page in (*first, *second[:2]):
        pool.publish(page, bytes([page]))
    pool.release(first)
    pool.release(second)
    assert [pool.take(), pool.take()] == [second[2], first[1]]
    assert [bytes([page]) in pool.by_name for page in first] == [True, False]


@pytest.mark.parametrize(("tokens_per_s", "budget"), [(5000, 192), (40000, 1792), (100, 64)])
def test_the_budget_beside_streams_follows_the_measured_speed(tokens_per_s, budget):
    pacer = Pacer()
    for _ in range(30):
        tokens = pacer.budget_tokens(streams=8)
        pacer.observe(tokens, tokens / tokens_per_s)
    assert pacer.budget_tokens(streams=8) == budget


def test_a_slow_device_gets_small_chunks_only_while_streams_run():
    bench = Bench(context=2048, step_tokens=512, pages=200, elapsed_s=1.0)
    bench.add(request(range(600), 40))
    bench.add(request(range(1, 1500), 1))
    bench.drain()
    sizes = [sum(work.tokens for work in plan.work) for plan in bench.plans]
    assert sizes[:2] == [512, 512] and max(sizes[5:]) == 64
