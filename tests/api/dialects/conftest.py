import pytest

from batching.api.common.unknown_fields import warn_once
from batching.checkpoint.source import open_source
from batching.text.replies import Replies
from batching.types.request import Delta
from tests.support.files import TINY


@pytest.fixture
def asked(monkeypatch):
    """What the dialects hand on, in order."""
    seen, reply = [], Replies.reply
    monkeypatch.setattr(Replies, "reply", lambda self, asked: seen.append(asked) or reply(self, asked))
    return seen


@pytest.fixture
def script(tiny_server, monkeypatch):
    """Has the engine answer with a text that the tiny model does not know, a token at a time."""

    def say(text):
        async def generate(request):
            for token in open_source(TINY).tokenizer().encode(text).ids:
                yield Delta((token,), (), 0, None)
            yield Delta((2,), (), 0, "stop")

        monkeypatch.setattr(tiny_server.engine, "generate", generate)

    return say


@pytest.fixture
def warnings(caplog):
    warn_once.reset()
    return lambda word: sum(word in record.getMessage() for record in caplog.records)
