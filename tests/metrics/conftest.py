from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.gated import GatedBackend
from tests.support.server import serve


@pytest.fixture(autouse=True)
def quick_samples(monkeypatch):
    monkeypatch.setattr("batching.metrics.status_feed.INTERVAL_S", 0.05)


@pytest.fixture
def backend():
    return GatedBackend()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def start(backend, threads):
    """Starts a server on `backend`, whose gates open before it stops."""
    with ExitStack() as servers:
        yield lambda *model, **settings: servers.enter_context(serve(*model, backend=backend, **settings))
        backend.steps.allow(None)
        backend.loads.allow(None)


@pytest.fixture
def short_loops(monkeypatch):
    """A reply that loops is ended at 96 tokens."""
    monkeypatch.setattr("batching.text.repetition.WINDOWS", (96,))
    monkeypatch.setattr("batching.text.repetition.CHECK_INTERVAL", 16)
