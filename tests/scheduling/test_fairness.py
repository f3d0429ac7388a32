"""Tenants and background work, counted in steps of the simulated device."""

from collections import Counter

import pytest

from batching.scheduling.fairness import PROMOTED_TOKENS, PROMOTION_STEPS
from tests.support.scheduler import SchedulerHarness, expected_reply, request

FEW_STEPS = 6
# What the flood uses up.
SCARCE = {
    "rows": {"rows": 4, "pages": 99},
    "the step": {"rows": 8, "pages": 99, "step_tokens": 8},
    "pages": {"rows": 32, "pages": 16},
    "windows": {"rows": 32, "pages": 99, "window": 16, "window_pages": 12},
    "states": {"rows": 32, "pages": 99, "states": 4},
}


def step(harness, count=1):
    for _ in range(count):
        while len(harness.in_flight) < 2 and harness.launch():
            pass
        harness.retire()


def steps_until(harness, condition, meanwhile=lambda: None):
    for count in range(5000):
        if condition():
            return count
        meanwhile()
        step(harness)
    pytest.fail("it never came true")


def flood(harness, count, **group):
    return [harness.add(request([5, number], 80, **group)) for number in range(count)]


def rows_of(harness):
    return Counter(sequence.request.tenant for sequence in harness.scheduler.running)


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("group", [{"tenant": "other"}, {"priority": 1}], ids=str)
@pytest.mark.parametrize("scarce", SCARCE)
def test_500_queued_requests_delay_a_single_one_by_a_few_steps(scarce, group, speculates):
    harness = SchedulerHarness(**SCARCE[scarce], speculates=speculates, elapsed_s=0.001)
    flood(harness, 500, **group)
    step(harness, 25)
    single = harness.add(asked := request([6] * (1 if scarce == "the step" else 30), 20))
    assert steps_until(harness, lambda: harness.replies[single]) <= FEW_STEPS
    assert steps_until(harness, lambda: single in harness.finishes) <= 20 + FEW_STEPS
    assert harness.replies[single] == expected_reply(asked, 96)


@pytest.mark.parametrize("scarce", [{"rows": 1, "pages": 99}, {"rows": 4, "pages": 6}], ids=str)
def test_tenants_take_turns_where_only_one_request_fits(scarce, monkeypatch):
    monkeypatch.setattr("batching.scheduling.fairness.TIME_SLICE_STEPS", 10)
    harness = SchedulerHarness(**scarce)
    asked = request([5] * 50, 45, tenant="ann"), request([6] * 50, 25, tenant="bob")
    first = harness.add(asked[0])
    step(harness, 5)
    second = harness.add(asked[1])
    assert 10 <= steps_until(harness, lambda: harness.replies[second]) <= 10 + 2 * FEW_STEPS
    assert first not in harness.finishes
    steps_until(harness, lambda: len(harness.finishes) == 2)
    assert [harness.replies[first], harness.replies[second]] == [expected_reply(each, 96) for each in asked]
    assert harness.scheduler.preemptions <= 70 // 10


def test_one_tenants_requests_keep_their_order_and_none_is_preempted():
    harness = SchedulerHarness(pages=99)
    sequences = flood(harness, 10)
    harness.drain()
    assert list(harness.finishes) == sequences and not harness.scheduler.preemptions


def test_rows_are_split_evenly_at_once_and_then_nobody_is_preempted():
    harness = SchedulerHarness(rows=13, pages=200)
    for tenant, shares in [("a", [13]), ("b", [6, 7]), ("c", [4, 4, 5])]:
        flood(harness, 40, tenant=tenant)
        step(harness, FEW_STEPS)
        assert sorted(rows_of(harness).values()) == shares
    step(harness, 100)
    assert harness.scheduler.preemptions == 6 + 4


def test_long_prompts_of_two_tenants_take_turns():
    harness = SchedulerHarness(context=700, pages=99)
    long = harness.add(request([5] * 640, 1, tenant="a"))
    step(harness, 2)
    short = harness.add(request([6] * 96, 1, tenant="b"))
    assert steps_until(harness, lambda: short in harness.finishes) <= 2 * 3 + 1
    assert 5 * 32 <= long.computed_tokens < 640


def test_a_background_prompt_stands_still_for_an_interactive_one():
    harness = SchedulerHarness(context=700, pages=99)
    long = harness.add(request([5] * 640, 1, priority=1))
    step(harness, 2)
    short, planned = harness.add(request([6] * 96, 1)), long.planned_tokens
    steps_until(harness, lambda: short.planned_tokens == 96)
    assert long.planned_tokens == planned


def test_lower_priority_numbers_go_first():
    harness = SchedulerHarness(rows=1)
    sequences = {priority: harness.add(request([5, priority], 3, priority=priority)) for priority in (7, 1, 0, 3)}
    harness.drain()
    assert list(harness.finishes) == [sequences[priority] for priority in (0, 1, 3, 7)]


@pytest.mark.parametrize("rows", [1, 4])
def test_background_work_finishes_though_interactive_work_never_lets_up(rows):
    harness = SchedulerHarness(rows=rows, pages=12)
    background = harness.add(asked := request([6] * 10, PROMOTED_TOKENS + 10, priority=1))

    def keep_up():
        while len(harness.scheduler.waiting) < 9:
            harness.add(request([5, len(harness.replies)], 12))

    steps = steps_until(harness, lambda: background in harness.finishes, keep_up)
    assert 2 * PROMOTION_STEPS < steps < 3 * PROMOTION_STEPS
    assert harness.replies[background] == expected_reply(asked, 96)


def test_tenants_that_come_and_go_do_not_starve_one_that_stays():
    harness = SchedulerHarness(rows=1)
    staying = [harness.add(request([5], 2, tenant="a")) for _ in range(5)]

    def come():
        if len(harness.scheduler.waiting) < 8:
            harness.add(request([6], 2, tenant=str(len(harness.replies))))

    assert steps_until(harness, lambda: staying[-1] in harness.finishes, come) < 150
