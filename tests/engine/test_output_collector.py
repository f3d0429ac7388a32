import asyncio

import pytest

from batching.budget import Budget
from batching.engine.output_collector import OutputCollector
from batching.errors import ModelError


def new_collector(interval_s):
    return OutputCollector(None, interval_s, Budget(0, "memory", "--memory").claim(""))


async def is_waiting(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return not task.done()


async def test_the_first_token_and_the_finish_go_at_once_and_the_rest_waits():
    collector = new_collector(interval_s=3600)
    collector.push(1, None)
    first = asyncio.create_task(collector.read())
    assert not await is_waiting(first) and first.result().tokens == (1,)
    second = asyncio.create_task(collector.read())
    for token in (2, 3):
        collector.push(token, None)
        assert await is_waiting(second)
    collector.finish("length")
    assert not await is_waiting(second) and second.result().tokens == (2, 3)


@pytest.mark.parametrize("interval_s", [0, 0.01])
async def test_a_token_goes_out_when_due_although_none_follows(interval_s):
    collector = new_collector(interval_s)
    for token in range(3):
        collector.push(token, None)
        assert (await asyncio.wait_for(collector.read(), 60)).tokens == (token,)


async def test_tokens_before_a_failure_are_not_lost():
    collector = new_collector(0)
    collector.push(1, None)
    collector.fail(ModelError("broken"))
    assert (await collector.read()).tokens == (1,)
    with pytest.raises(ModelError):
        await collector.read()
