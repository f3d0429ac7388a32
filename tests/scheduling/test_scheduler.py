"""The scheduler against a simulated device, which keeps in each cache slot the whole prefix that produced it."""

import random

import pytest

from batching.errors import ContextOverflow
from batching.scheduling.kv_cache.pool import PrefixCachingPool
from batching.scheduling.token_budget import TokenBudget
from tests.support.direct import holds_nothing
from tests.support.scheduler import SchedulerHarness, expected_reply, request

END = 0


KINDS = {
    "full": lambda rng: {},
    "windowed": lambda rng: {"window": rng.choice([5, 16, 17, 24]), "window_pages": rng.choice([4, 8, 30])},
    "recurrent": lambda rng: {"states": rng.choice([1, 2, 4, 20])},
    "both": lambda rng: KINDS["windowed"](rng) | KINDS["recurrent"](rng),
}


def random_history(seed, kinds):
    rng = random.Random(seed)
    sizes = {"step_tokens": [1, 7, 32, 200], "rows": [1, 3, 8], "pages": [6, 8, 12, 40]}
    sizes["speculates"] = [False, True]
    chosen = {name: rng.choice(options) for name, options in sizes.items()}
    harness = SchedulerHarness(**chosen, **KINDS[kinds](rng), draft_model=(None, "head", "model")[seed % 3])
    stems = [[rng.randrange(1, 5) for _ in range(95)] for _ in range(2)]
    canceled = set()
    for _ in range(300):
        action = rng.random()
        if action < 0.08:
            prompt = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 33, 70, 94])] + [9] * rng.randrange(2)
            group = {"tenant": rng.choice("aab"), "priority": rng.choice([0, 0, 1, 2])} if seed % 2 else {}
            limits = rng.choice([1, 2, 17, 50, None]), rng.choice([(), (END,)])
            harness.add(request(prompt, *limits, len(prompt) // 2, **group))
        elif action < 0.10 and harness.replies:
            sequence = rng.choice(list(harness.replies))
            canceled.add(sequence)
            harness.scheduler.finish_request(sequence)
            harness.check()
        elif action < 0.6 and len(harness.in_flight) < 3:
            harness.launch()
        elif harness.in_flight:
            harness.retire()
    harness.drain()
    return harness, canceled


@pytest.mark.parametrize("kinds", KINDS)
def test_any_history_leaks_no_page_shares_none_wrongly_and_ends_every_request(kinds, monkeypatch, eager_drafts):
    monkeypatch.setattr("batching.scheduling.speculative.policy.CATCH_UP_TOKENS", 40)
    monkeypatch.setattr("batching.scheduling.fairness.PROMOTION_STEPS", 9)
    monkeypatch.setattr("batching.scheduling.fairness.PROMOTED_TOKENS", 5)
    preemptions = hits = drafts = 0
    for seed in range(50):
        harness, canceled = random_history(seed, kinds)
        assert holds_nothing(harness.scheduler)
        assert harness.scheduler.fairness.is_empty
        for sequence, reply in harness.replies.items():
            expected = expected_reply(sequence.request, 96)
            assert reply == (expected[: len(reply)] if sequence in canceled else expected), seed
            assert sequence in canceled or sequence in harness.finishes
            hits += bool(sequence.cached_tokens)
        preemptions += harness.scheduler.preemptions
        drafts += sum(bool(work.draft) for plan in harness.plans for work in plan.work)
    assert preemptions > 10 and hits > 50 and drafts > 30, "these histories must reach the hard cases"


def test_a_long_prefill_is_chunked_beside_a_decode():
    harness = SchedulerHarness()
    harness.add(request([1], 50))
    harness.launch()
    harness.add(request(range(70), 1))
    assert [[work.tokens for work in harness.launch().work] for _ in range(3)] == [[1, 31], [1, 31], [1, 8]]


def test_no_step_is_spent_past_max_tokens():
    harness = SchedulerHarness()
    harness.add(request([1, 2, 3], 4))
    harness.drain()
    assert len(harness.plans) == 4


def test_a_follow_up_hits_the_prefix_cache_for_prompt_and_reply():
    harness = SchedulerHarness()
    first = harness.add(request(range(20), 30))
    harness.drain()
    second = harness.add(request([*first.tokens, 5], 1))
    harness.drain()
    assert second.cached_tokens == 48
    assert harness.plans[-1].work[0].tokens == 3


def test_a_prompt_that_fills_the_context_is_refused():
    with pytest.raises(ContextOverflow):
        SchedulerHarness().add(request(range(96)))


def test_uncached_pages_are_reused_first_and_then_the_oldest_tail_is_evicted():
    pool = PrefixCachingPool(5)
    first, second = [pool.allocate() for _ in range(2)], [pool.allocate() for _ in range(3)]
    for page in (*first, *second[:2]):
        pool.cache(page, bytes([page]))
    pool.release(first)
    pool.release(second)
    assert [pool.allocate(), pool.allocate()] == [second[2], first[1]]
    assert [bytes([page]) in pool.slot_by_hash for page in first] == [True, False]


@pytest.mark.parametrize(("tokens_per_s", "budget"), [(5000, 192), (40000, 1792), (100, 64)])
def test_the_budget_beside_decodes_follows_the_measured_speed(tokens_per_s, budget):
    token_budget = TokenBudget()
    for _ in range(30):
        tokens = token_budget.step_tokens(decodes=8)
        token_budget.observe(tokens, tokens / tokens_per_s)
    assert token_budget.step_tokens(decodes=8) == budget


def test_a_slow_device_gets_small_prefill_chunks_only_beside_decodes():
    harness = SchedulerHarness(context=2048, step_tokens=512, pages=200, elapsed_s=1.0)
    harness.add(request(range(600), 40))
    harness.add(request(range(1, 1500), 1))
    harness.drain()
    sizes = [sum(work.tokens for work in plan.work) for plan in harness.plans]
    assert sizes[:2] == [512, 512] and max(sizes[5:]) == 64
