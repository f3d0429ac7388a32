"""A tensor-parallel worker process: it runs one shard of a model on one device, as the main process tells it."""

import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch

from batching.checkpoint.source import open_source
from batching.distributed.tensor.group import TensorParallelGroup
from batching.distributed.tensor.shard import Shard
from batching.distributed.tensor.weights import ShardLoader, shard_load_plan
from batching.errors import BatchingError
from batching.registry.support import check_support
from batching.runtime.device import Device
from batching.runtime.load_plan import make_load_plan
from batching.runtime.native_model import NativeModel
from batching.types.backend import T
from batching.types.memory import Capacity
from batching.types.model import ModelInfo
from batching.types.step import StepPlan, StepResult

log = logging.getLogger("batching")


class Worker(logging.Handler):
    """A Worker serves the WorkerPool's calls of its methods.

    It is also the context of its model's load, and the log handler that sends the process's log to the main one.
    """

    def __init__(self, connection: Connection, rank: int, ranks: int, rendezvous_file: str) -> None:
        super().__init__()
        self._connection = connection
        self._rank = rank
        self._ranks = ranks
        self._rendezvous_file = rendezvous_file
        self._send_lock = threading.Lock()

    # What the main process calls

    def load(
        self, model: ModelInfo, device_factories: Sequence[Callable[[], Device]], room_bytes: int, dtype: torch.dtype
    ) -> tuple[int, bool]:
        """The size of its weights, and whether its steps can be graphs."""
        self._group = TensorParallelGroup(self._rank, self._ranks)
        self._device = device_factories[self._rank]()
        self._device.enter_thread()
        source = open_source(model.weights.path)
        config = check_support(source, model.weights.settings)
        assert config
        whole_plan = make_load_plan(model, source, config, self._device, room_bytes)
        shard_plan = shard_load_plan(whole_plan, Shard(config, self._ranks, self._rank))
        shard_plan = replace(shard_plan, dtype=dtype, loader=partial(ShardLoader, group=self._group))
        self._model = NativeModel(shard_plan, self._device, eager=False)
        self._model.load(self)
        return self._model.weight_bytes, self._model.has_graphs

    def join(self, graphs: bool) -> None:
        self._group.join(self._device.torch, self._rendezvous_file)
        self._model.kernels = self._group.with_collectives(self._model.kernels)
        self._model.has_graphs = graphs

    def reserved_bytes(self) -> int:
        """Of its GPU, once it has given back what it does not need."""
        self._device.release_memory()
        return torch.cuda.memory_reserved()

    def start(self, capacity: Capacity) -> Sequence[int]:
        self._runner = self._model.start(capacity)
        return self._runner.slot_bytes

    def step(self, plan: StepPlan) -> None:
        self._runner.forward(plan)
        self._runner.sample(plan)

    def collect(self) -> tuple[StepResult, Counter[str]] | None:
        """The first rank answers for all, with its launches since it last did."""
        result = self._runner.collect()
        launches = Counter(self._device.launches)
        self._device.launches.update(dict.fromkeys(launches, 0))
        return (result, launches) if self._rank == 0 else None

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        return self._runner.save(kind, slots)

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        """Each of `contents` holds every rank's part in turn."""
        size = self._runner.slot_bytes[kind]
        start = self._rank * size
        self._runner.restore(kind, slots, [content[start : start + size] for content in contents])

    def stop(self) -> None:
        self._runner.close()

    # LoadContext and logging.Handler

    def on_device(self, job: Callable[[], T]) -> T:
        return job()

    def report(self, stage: str, done: int, total: int) -> None:
        self._send("progress", (stage, done, total))

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", (record.levelno, self.format(record)))

    # The connection

    def serve(self) -> None:
        calls = SimpleQueue[Any]()
        receiver = threading.Thread(target=self._receive, args=(calls,), daemon=True)
        receiver.start()
        try:
            while True:
                method, arguments, wants_result = calls.get()
                result = getattr(self, method)(*arguments)
                if wants_result:
                    self._send("result", result)
        except BatchingError as error:
            self._send("refusal", str(error))
        except Exception as error:
            log.exception("Worker %d failed.", self._rank)
            self._send("failure", f"{type(error).__name__}: {error}")
        receiver.join()  # if the process ended now, the other ranks would report that instead of the cause

    def _receive(self, calls: "SimpleQueue[Any]") -> None:
        """The connection closes when the main process ends in any way. This thread sees that even in a collective."""
        try:
            while True:
                calls.put(self._connection.recv())
        finally:
            os._exit(1)

    def _send(self, kind: str, content: object) -> None:
        with self._send_lock:
            self._connection.send((kind, content))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and requests still have their grace
    connection_fd, rendezvous_fd, rank, ranks = map(int, sys.argv[1:])
    worker = Worker(Connection(connection_fd), rank, ranks, f"/proc/self/fd/{rendezvous_fd}")
    log.setLevel(logging.INFO)
    log.addHandler(worker)
    worker.serve()


if __name__ == "__main__":
    main()
