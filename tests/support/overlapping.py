"""A CPU whose steps overlap as a GPU's do."""

import torch

from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device


class OverlappingBackend(TorchBackend):
    """A CPU that launches a step before the last is collected, and whose copies arrive only when waited for."""

    class Late(Device):
        def __init__(self):
            super().__init__()
            self.copies = []

        def fetch(self, tensor):
            late = torch.full_like(tensor, 9)
            self.copies.append((late, tensor.clone()))
            return late

        def record_event(self):
            copies, self.copies = self.copies, []
            return copies

        def wait_between(self, first, last):
            for late, real in last:
                late.copy_(real)
            return 0.001

    def __init__(self):
        super().__init__(self.Late())

    def open(self, model, room_bytes):
        def start(capacity):
            runner = plain_start(capacity)
            runner.asynchronous = True
            return runner

        handle = super().open(model, room_bytes)
        plain_start, handle.start = handle.start, start
        return handle
