import asyncio

import pytest

from batching.budget import Budget
from batching.engine.output_collector import OutputCollector
from batching.errors import ModelError


def new_channel(interval_s):
    return OutputCollector(None, interval_s, Budget(0, "memory", "--memory").claim(""))


async def is_waiting(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return not task.done()


async def test_the_first_token_and_the_finish_go_at_once_and_the_rest_waits():
    channel = new_channel(interval_s=3600)
    channel.push(1, None)
    first = asyncio.create_task(channel.read())
    assert not await is_waiting(first) and first.result().tokens == (1,)
    second = asyncio.create_task(channel.read())
    for token in (2, 3):
        channel.push(token, None)
        assert await is_waiting(second)
    channel.finish("length")
    assert not await is_waiting(second) and second.result().tokens == (2, 3)


@pytest.mark.parametrize("interval_s", [0, 0.01])
async def test_a_token_goes_out_when_due_although_none_follows(interval_s):
    channel = new_channel(interval_s)
    for token in range(3):
        channel.push(token, None)
        assert (await asyncio.wait_for(channel.read(), 60)).tokens == (token,)


async def test_tokens_before_a_failure_are_not_lost():
    channel = new_channel(0)
    channel.push(1, None)
    channel.fail(ModelError("broken"))
    assert (await channel.read()).tokens == (1,)
    with pytest.raises(ModelError):
        await channel.read()
