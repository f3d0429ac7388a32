"""What a step costs, counted in lines of Python that run, since no test may depend on a timing."""

import asyncio
import sys
from contextlib import closing

import pytest

from batching.scheduling.scheduler import Scheduler
from batching.text.watchdog import Watchdog
from batching.types.memory import Capacity
from batching.types.step import StepResult
from benchmarks.overhead import rows
from tests.support.scheduler import request


def lines_a_step(clients=16, pages=200, earlier_steps=100):
    scheduler, lines, sent = Scheduler(Capacity(128, 64, 8, pages), b""), 0, 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    def step():
        nonlocal sent
        while len(scheduler.waiting) + len(scheduler.running) < clients:
            sent += 1
            scheduler.add_request(request([sent] * 40, 20 + sent % 5))
        work = scheduler.schedule().work
        scheduler.update_from_output(StepResult(tuple((7,) * each.samples for each in work), {}, 0.01))

    for _ in range(earlier_steps):
        step()
    before = sys.gettrace()
    sys.settrace(count)
    try:
        for _ in range(200):
            step()
    finally:
        sys.settrace(before)
    return lines / 200


def test_a_step_costs_the_same_at_ten_times_the_queue_the_uptime_or_the_cache():
    usual = lines_a_step(earlier_steps=300)  # the cache is full by then
    for more in ({"clients": 160}, {"earlier_steps": 3000}, {"pages": 2000, "earlier_steps": 3000}):
        assert lines_a_step(**more) == pytest.approx(usual, rel=0.05), more


async def test_a_watchdog_ends_only_a_wait_that_is_too_long_and_lets_a_cancel_through():
    with closing(Watchdog(0.01)) as watchdog:
        await asyncio.sleep(0.03)  # not a wait of its own
        with pytest.raises(TimeoutError):
            await watchdog.watch(asyncio.Event().wait())
    with closing(Watchdog(3600)) as watchdog:
        waiting = asyncio.create_task(watchdog.watch(asyncio.Event().wait()))
        await asyncio.sleep(0)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting


@pytest.mark.slow
async def test_the_benchmark_gets_every_token_of_every_row():
    found = await rows(streams=2, tokens=16)
    assert len(found) == 5 and all(row.tokens_per_s > 0 for row in found.values())
