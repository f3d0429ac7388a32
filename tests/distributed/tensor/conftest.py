import pytest

from batching.distributed.tensor import model
from batching.distributed.tensor.worker_pool import WorkerPool


@pytest.fixture(scope="package")
def started():
    by_count = {}
    yield by_count
    for workers in by_count.values():
        workers.close()


@pytest.fixture
def reused_workers(started, monkeypatch):
    """Real processes, which load one test's model after another's: starting them takes longer than a test."""

    class Reused:
        def __init__(self, count, threads):
            if count not in started or started[count].processes[0].returncode is not None:
                started[count] = WorkerPool(count, threads)
            self.processes = started[count].processes
            self.collective_rpc = started[count].collective_rpc
            self.broadcast = started[count].broadcast

        def close(self):
            pass

    monkeypatch.setattr(model, "WorkerPool", Reused)
