"""A reply that loops is ended, and one that only looks repetitive goes on."""

import logging
import random
from dataclasses import replace

import pytest

from batching.api.openai.chat import ChatCompletionRequest
from batching.settings import ServerSettings
from batching.text.repetition import find_loop_end
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Finish
from batching.types.request import Delta, Logprobs
from tests.support.direct import describe
from tests.support.files import TINY


def words(count, seed=0):
    return random.Random(seed).choices(range(40, 120), k=count)


LOOP = words(700) + words(7, seed=1) * 700


class LongWinded:
    """A LongWinded is an engine that says given tokens, far more than a model could write in a test's time."""

    def __init__(self, tokens, delta_tokens=100, **settings):
        self.model = replace(describe(TINY, **settings), context_tokens=1 << 15)
        self.replies = ReplyGenerator(self, ServerSettings())
        self.tokens, self.delta_tokens = tuple(tokens), delta_tokens

    async def describe(self, name):
        return self.model

    async def generate(self, request):
        if request.max_tokens == 1:  # a step of a beam search
            token = self.tokens[len(request.prompt) % len(self.tokens)]
            yield Delta((token,), (Logprobs(0.0, ((token, 0.0),)),), 0, "length")
            return
        for start in range(0, len(self.tokens), self.delta_tokens):
            yield Delta(self.tokens[start : start + self.delta_tokens], (), 0, None)
        yield Delta((2,), (), 0, "stop")

    async def ending(self, **fields):
        """The first choice's finish reason, and the request's record."""
        events = self.replies.reply(ChatCompletionRequest(messages="Hi", **fields).translate())
        finishes = [event async for event in events if isinstance(event, Finish)]
        return finishes[0].reason, self.replies.request_log.recent[0]


@pytest.mark.parametrize(("period", "end"), [(1, 3584), (7, 3584), (1024, 3584), (1025, 14336), (4096, 14336)])
def test_a_cycle_is_found_after_thousands_of_tokens(period, end):
    tokens = words(300, seed=1) + words(period) * (16000 // period + 1)
    assert find_loop_end(tokens, 0) == end
    assert find_loop_end(tokens[: end - 1], 0) is None and find_loop_end(tokens[:end], end - 1) == end


def test_text_that_is_no_exact_cycle_goes_on():
    table = "".join(f"| {row} | open | none | 0 | 0 |\n" for row in range(900))
    code = "".join(f"def test_{name}():\n    assert run() == 0\n\n\n" for name in words(900))
    runs = "".join("0, " * 900 + str(row) for row in range(10))
    for text in (table, code, runs):
        assert find_loop_end(list(text.encode()), 0) is None
    assert find_loop_end(words(5000) * 2, 0) is None


@pytest.mark.parametrize("delta_tokens", [1, 1000])
async def test_a_loop_ends_with_length_and_its_cause(delta_tokens, caplog):
    caplog.set_level(logging.INFO, "batching")
    reason, record = await LongWinded(LOOP, delta_tokens, max_tokens=9000).ending(n=2)
    assert (reason, record.outcome, record.cause) == ("length", "length", "repetition")
    assert record.completion_tokens == 2 * 4096
    assert "outcome=length" in caplog.messages[-1] and "cause=repetition" in caplog.messages[-1]


async def test_a_beam_that_loops_ends():
    reason, record = await LongWinded(words(7)).ending(use_beam_search=True)
    assert (reason, record.cause, record.completion_tokens) == ("length", "repetition", 3072)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 9000},
        {"ignore_eos": True},
        {"ban_eos_token": True},
        {"response_format": {"type": "json_object"}},
        {"min_tokens": 5500},
    ],
    ids=str,
)
async def test_a_client_that_says_how_the_reply_ends_gets_all_of_it(fields):
    reason, record = await LongWinded(LOOP).ending(**fields)
    assert (reason, record.cause, record.completion_tokens) == ("stop", None, len(LOOP) + 1)


async def test_no_limit_lifts_the_model_s_own_but_a_loop_still_ends():
    engine = LongWinded(LOOP, max_tokens=1)
    reason, record = await engine.ending(max_tokens=-1)
    assert (reason, record.cause, record.completion_tokens) == ("length", "repetition", 4096)
