import pytest

from batching.distributed.tensor import model
from batching.distributed.tensor.workers import Workers


@pytest.fixture(scope="package")
def started():
    yield (by_count := {})
    for workers in by_count.values():
        workers.close()


@pytest.fixture
def reused_workers(started, monkeypatch):
    """Real processes, which load one test's model after another's: starting them takes longer than a test."""

    class Lent:
        def __init__(self, count, threads):
            if count not in started or started[count].processes[0].returncode is not None:
                started[count] = Workers(count, threads)
            self.processes, self.ask, self.tell = started[count].processes, started[count].ask, started[count].tell

        def close(self):
            pass

    monkeypatch.setattr(model, "Workers", Lent)
