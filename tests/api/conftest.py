import httpx
import pytest

from batching.api.common.unknown_fields import warn_once
from batching.checkpoint.source import open_source
from batching.text.reply_generator import ReplyGenerator
from batching.types.request import Delta
from tests.support.files import TINY
from tests.support.server import PATIENCE_S, serve
from tests.support.status import registry_of
from tests.support.tenants import ADMIN_KEY, add_tenant, bearer


@pytest.fixture
def asked(monkeypatch):
    """What the dialects hand on, in order."""
    seen, reply = [], ReplyGenerator.reply
    monkeypatch.setattr(ReplyGenerator, "reply", lambda self, asked: seen.append(asked) or reply(self, asked))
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


@pytest.fixture(scope="package")
def keyed_server(tmp_path_factory):
    """Serves the models `a` and `b`. `bob` may use only `b`, and `root` is an admin."""
    folder = tmp_path_factory.mktemp("shared")
    (file := folder / "keys.json").touch()
    given = {"ann": (), "bob": ("--model", "b:latest"), "root": ("--admin",)}
    held = {name: add_tenant(file, name, *flags) for name, flags in given.items()} | {"admin": ADMIN_KEY}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batching.metrics.status_feed.INTERVAL_S", 0.05)
        with serve("a", registry=registry_of(folder, "a", "b"), key_file=file, api_key=ADMIN_KEY) as server:
            server.key_file, server.keys = file, held
            server.by = {
                name: httpx.Client(base_url=server.url, headers=bearer(key), timeout=PATIENCE_S, trust_env=False)
                for name, key in held.items()
            }
            yield server
            for client in server.by.values():
                client.close()
