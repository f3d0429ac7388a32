import asyncio

import pytest

from batching.errors import TimedOut
from batching.settings import Sampling, ServerSettings
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Finish, Options, RawPrompts
from batching.types.request import Delta
from tests.support.direct import describe
from tests.support.files import TINY


class OneRowEngine:
    """Runs one choice at a time. Each token takes 100 s on the loop's clock, and adds no text."""

    def __init__(self, monkeypatch):
        self._row, self._now = asyncio.Lock(), asyncio.get_running_loop().time()
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: self._now)

    async def describe(self, name):
        return describe(TINY)

    async def generate(self, request):
        async with self._row:
            for left in reversed(range(5)):
                self._now += 100
                for _ in range(10):
                    await asyncio.sleep(0)
                yield Delta((0,), (), 0, None if left else "length")


async def test_the_timeout_counts_from_the_last_token_of_any_choice(monkeypatch):
    engine, asked = OneRowEngine(monkeypatch), RawPrompts(("x",), Options(None, Sampling(), n=2))
    assert [type(event) async for event in ReplyGenerator(engine, ServerSettings(timeout=250)).reply(asked)].count(
        Finish
    ) == 2
    with pytest.raises(TimedOut):
        await anext(ReplyGenerator(engine, ServerSettings(timeout=50)).reply(asked))
