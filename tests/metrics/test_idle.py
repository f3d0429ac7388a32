"""A server that nobody watches."""

from batching.engine.engine import Engine
from batching.registry.catalog import Catalog
from tests.support.files import COUNT
from tests.support.server import wait_until
from tests.support.status import message_where, registry_of


def test_the_registry_is_listed_only_while_somebody_listens(start, backend, threads, tmp_path, monkeypatch):
    def record_calls(owner, method, calls):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *arguments: calls.append(arguments) or original(*arguments))

    def listings_during_three_samples():
        before = len(listings), len(samples)
        wait_until(lambda: len(samples) >= before[1] + 3)
        return len(listings) - before[0]

    listings, samples = [], []
    record_calls(Catalog, "all", listings)
    record_calls(Engine, "status", samples)
    record_calls(Engine, "activity", samples)
    server = start("a", registry=registry_of(tmp_path, "a", "b"))
    backend.steps.allow(0)
    threads.submit(server.say, COUNT)
    wait_until(lambda: backend.steps.held)
    assert listings_during_three_samples() == 0
    message = message_where(server, lambda message: len(message["models"]) == 2)
    assert message["queues"][0]["y"][-2:] == [1, 1] and message["mems"][0]["y"][-1] > 0
    wait_until(lambda: listings_during_three_samples() == 0)
