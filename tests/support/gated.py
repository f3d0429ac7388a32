"""A backend that does only as much as a test allows, so that no test depends on how fast things happen."""

import threading
from functools import partial

from batching.ops.kernels import REFERENCE_KERNELS
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from tests.support.server import PATIENCE_S


class Gate:
    """A Gate holds the threads that enter it until the test lets them through."""

    def __init__(self):
        self.passed = self.held = 0
        self._limit = None
        self._changed = threading.Condition()

    def allow(self, count):
        """Let `count` more through; None lets all."""
        with self._changed:
            self._limit = None if count is None else self.passed + count
            self._changed.notify_all()

    def enter(self):
        with self._changed:
            self.held += 1
            opened = self._changed.wait_for(lambda: self._limit is None or self.passed < self._limit, PATIENCE_S)
            assert opened, "the test never opened the gate"
            self.held -= 1
            self.passed += 1


class GatedBackend(TorchBackend):
    """A GatedBackend puts a gate before each load and each step, and records them."""

    def __init__(self, device=None):
        super().__init__(device or Device())
        self.steps, self.loads = Gate(), Gate()
        self.loaded, self.started, self.plans = [], [], []  # names when read from files, and when given a cache

    def open(self, model, room_bytes):
        handle = super().open(model, room_bytes)

        def load(context, load=handle.load):
            self.loads.enter()
            load(context)
            self.loaded.append(model.name)

        def start(capacity, start=handle.start):
            runner = start(capacity)
            runner.forward = partial(self._forward, runner.forward)
            self.started.append(model.name)
            return runner

        handle.load, handle.start, handle.candidate_kernels = load, start, lambda: REFERENCE_KERNELS
        return handle

    def _forward(self, forward, plan):
        self.steps.enter()
        self.plans.append(plan)
        forward(plan)
