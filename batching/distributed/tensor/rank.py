"""A worker process: it runs the narrower model on one device, and does what the main process says."""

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
from batching.distributed.tensor.weights import ShardLoader, narrowed
from batching.errors import BatchingError
from batching.registry.support import check_support
from batching.runtime.device import Device
from batching.runtime.load_plan import make_load_plan
from batching.runtime.native import NativeModel
from batching.types.backend import T
from batching.types.memory import Capacity
from batching.types.model import ModelInfo
from batching.types.step import StepPlan, StepResult


class _Model(NativeModel):
    def join(self, group: TensorParallelGroup, graphs: bool) -> None:
        self._kernels, self._graphs = group.share(self._kernels), graphs


class Rank(logging.Handler):
    """Each public method is an order. It is also the load's context, and the handler of the process's log."""

    def __init__(self, line: Connection, rank: int, ranks: int, meeting_file: str) -> None:
        super().__init__()
        self._line, self._place, self._meeting_file = line, (rank, ranks), meeting_file
        self._sending = threading.Lock()

    def load(
        self, model: ModelInfo, devices: Sequence[Callable[[], Device]], room_bytes: int, dtype: torch.dtype
    ) -> tuple[int, bool]:
        """The size of its weights, and whether its steps can be graphs."""
        group = self._group = TensorParallelGroup(*self._place)
        device = self._device = devices[group.rank]()
        device.enter_thread()
        source = open_source(model.weights.path)
        config = check_support(source, model.weights.settings)
        assert config
        load_plan = narrowed(
            make_load_plan(model, source, config, device, room_bytes), Shard(config, group.ranks, group.rank)
        )
        self._model = _Model(
            replace(load_plan, dtype=dtype, loader=partial(ShardLoader, group=group)), device, eager=False
        )
        self._model.load(self)
        return self._model.weight_bytes, self._model.has_graphs

    def join(self, graphs: bool) -> None:
        self._group.join(self._device.torch, self._meeting_file)
        self._model.join(self._group, graphs)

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
        result, launches = self._runner.collect(), Counter(self._device.launches)
        self._device.launches.update(dict.fromkeys(launches, 0))
        return None if self._group.rank else (result, launches)

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        return self._runner.save(kind, slots)

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        size = self._runner.slot_bytes[kind]
        self._runner.restore(kind, slots, [each[self._group.rank * size :][:size] for each in contents])

    def stop(self) -> None:
        self._runner.close()

    def on_device(self, job: Callable[[], T]) -> T:
        return job()

    def report(self, stage: str, done: int, total: int) -> None:
        self._send("progress", (stage, done, total))

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", (record.levelno, self.format(record)))

    def _send(self, kind: str, content: object) -> None:
        with self._sending:
            self._line.send((kind, content))

    def _listen(self, orders: "SimpleQueue[Any]") -> None:
        """The line closes when the main process ends in any way. This thread sees that even during an exchange."""
        try:
            while True:
                orders.put(self._line.recv())
        finally:
            os._exit(1)

    def serve(self) -> None:
        orders = SimpleQueue[Any]()
        (listener := threading.Thread(target=self._listen, args=(orders,), daemon=True)).start()
        try:
            while True:
                name, given, wants_answer = orders.get()
                answer = getattr(self, name)(*given)
                if wants_answer:
                    self._send("answer", answer)
        except BatchingError as error:
            self._send("refusal", str(error))
        except Exception as error:
            logging.getLogger("batching").exception("Worker %d failed.", self._place[0])
            self._send("failure", f"{type(error).__name__}: {error}")
        listener.join()  # if it ended now, the other ranks would report that instead of the cause


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and requests still have their grace
    line, meeting, rank, ranks = map(int, sys.argv[1:])
    worker, log = Rank(Connection(line), rank, ranks, f"/proc/self/fd/{meeting}"), logging.getLogger("batching")
    log.setLevel(logging.INFO)
    log.addHandler(worker)
    worker.serve()
