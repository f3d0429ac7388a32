"""Tenants and background work, counted in steps of the imaginary device."""

from collections import Counter

import pytest

from batching.scheduling.fairness import OVERDUE_TOKENS, PATIENCE_STEPS
from tests.support.scheduler import Bench, expected_reply, request

FEW_STEPS = 6
# What the flood uses up.
SCARCE = {
    "rows": {"rows": 4, "pages": 99},
    "the step": {"rows": 8, "pages": 99, "step_tokens": 8},
    "pages": {"rows": 32, "pages": 16},
    "windows": {"rows": 32, "pages": 99, "window": 16, "window_pages": 12},
    "states": {"rows": 32, "pages": 99, "states": 4},
}


def step(bench, count=1):
    for _ in range(count):
        while len(bench.in_flight) < 2 and bench.launch():
            pass
        bench.retire()


def steps_until(bench, condition, meanwhile=lambda: None):
    for count in range(5000):
        if condition():
            return count
        meanwhile()
        step(bench)
    pytest.fail("it never came true")


def flood(bench, count, **party):
    return [bench.add(request([5, number], 80, **party)) for number in range(count)]


def rows_of(bench):
    return Counter(sequence.request.tenant for sequence in bench.scheduler.running)


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("party", [{"tenant": "other"}, {"priority": 1}], ids=str)
@pytest.mark.parametrize("scarce", SCARCE)
def test_500_queued_requests_delay_a_single_one_by_a_few_steps(scarce, party, speculates):
    bench = Bench(**SCARCE[scarce], speculates=speculates)
    flood(bench, 500, **party)
    step(bench, 25)
    single = bench.add(asked := request([6] * (1 if scarce == "the step" else 30), 20))
    assert steps_until(bench, lambda: bench.replies[single]) <= FEW_STEPS
    assert steps_until(bench, lambda: single in bench.finishes) <= 20 + FEW_STEPS
    assert bench.replies[single] == expected_reply(asked, 96)


@pytest.mark.parametrize("scarce", [{"rows": 1, "pages": 99}, {"rows": 4, "pages": 6}], ids=str)
def test_tenants_take_turns_where_only_one_request_fits(scarce, monkeypatch):
    monkeypatch.setattr("batching.scheduling.fairness.TURN_STEPS", 10)
    bench = Bench(**scarce)
    asked = request([5] * 50, 45, tenant="ann"), request([6] * 50, 25, tenant="bob")
    first = bench.add(asked[0])
    step(bench, 5)
    second = bench.add(asked[1])
    assert 10 <= steps_until(bench, lambda: bench.replies[second]) <= 10 + 2 * FEW_STEPS
    assert first not in bench.finishes
    steps_until(bench, lambda: len(bench.finishes) == 2)
    assert [bench.replies[first], bench.replies[second]] == [expected_reply(each, 96) for each in asked]
    assert bench.scheduler.preemptions <= 70 // 10


def test_one_tenants_requests_keep_their_order_and_none_is_preempted():
    bench = Bench(pages=99)
    sequences = flood(bench, 10)
    bench.drain()
    assert list(bench.finishes) == sequences and not bench.scheduler.preemptions


def test_rows_are_split_evenly_at_once_and_then_nobody_is_preempted():
    bench = Bench(rows=13, pages=200)
    for tenant, shares in [("a", [13]), ("b", [6, 7]), ("c", [4, 4, 5])]:
        flood(bench, 40, tenant=tenant)
        step(bench, FEW_STEPS)
        assert sorted(rows_of(bench).values()) == shares
    step(bench, 100)
    assert bench.scheduler.preemptions == 6 + 4


def test_long_prompts_of_two_tenants_take_turns():
    bench = Bench(context=700, pages=99)
    long = bench.add(request([5] * 640, 1, tenant="a"))
    step(bench, 2)
    short = bench.add(request([6] * 96, 1, tenant="b"))
    assert steps_until(bench, lambda: short in bench.finishes) <= 2 * 3 + 1
    assert 5 * 32 <= long.computed_tokens < 640


def test_a_background_prompt_stands_still_for_an_interactive_one():
    bench = Bench(context=700, pages=99)
    long = bench.add(request([5] * 640, 1, priority=1))
    step(bench, 2)
    short, planned = bench.add(request([6] * 96, 1)), long.planned_tokens
    steps_until(bench, lambda: short.planned_tokens == 96)
    assert long.planned_tokens == planned


def test_lower_priority_numbers_go_first():
    bench = Bench(rows=1)
    sequences = {priority: bench.add(request([5, priority], 3, priority=priority)) for priority in (7, 1, 0, 3)}
    bench.drain()
    assert list(bench.finishes) == [sequences[priority] for priority in (0, 1, 3, 7)]


@pytest.mark.parametrize("rows", [1, 4])
def test_background_work_finishes_though_interactive_work_never_lets_up(rows):
    bench = Bench(rows=rows, pages=12)
    background = bench.add(asked := request([6] * 10, OVERDUE_TOKENS + 10, priority=1))

    def keep_up():
        while len(bench.scheduler.waiting) < 9:
            bench.add(request([5, len(bench.replies)], 12))

    steps = steps_until(bench, lambda: background in bench.finishes, keep_up)
    assert 2 * PATIENCE_STEPS < steps < 3 * PATIENCE_STEPS
    assert bench.replies[background] == expected_reply(asked, 96)


def test_tenants_that_come_and_go_do_not_starve_one_that_stays():
    bench = Bench(rows=1)
    staying = [bench.add(request([5], 2, tenant="a")) for _ in range(5)]

    def come():
        if len(bench.scheduler.waiting) < 8:
            bench.add(request([6], 2, tenant=str(len(bench.replies))))

    assert steps_until(bench, lambda: staying[-1] in bench.finishes, come) < 150
