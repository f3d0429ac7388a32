"""The scheduler against an imaginary device, which keeps in each cache slot the whole prefix that produced it."""

import random

import pytest

from batching.errors import ContextOverflow
from batching.scheduling.kv_cache.pool import Pool
from batching.scheduling.pacing import Pacer
from tests.support.direct import holds_nothing
from tests.support.scheduler import Bench, expected_reply, request

END = 0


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
