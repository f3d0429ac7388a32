"""Replays each form of launch from a graph, once it has run."""

import logging
from collections.abc import Callable, Hashable

from batching.runtime.device import Device, Replay

log = logging.getLogger(__name__)


class Graphs:
    def __init__(self, device: Device, enabled: bool) -> None:
        self.replays = 0
        self.eager_runs = 0
        self._device = device
        self._enabled = enabled
        self._captured: dict[Hashable, Replay] = {}

    def run(self, key: Hashable, body: Callable[[], None]) -> None:
        """For one key, `body` must always make the same launches on the same buffers."""
        if replay := self._captured.get(key):
            self.replays += 1
            replay()
            return
        self.eager_runs += 1
        body()
        self.capture(key, body)  # the device works on that run meanwhile

    def capture(self, key: Hashable, body: Callable[[], None]) -> None:
        """Without running it, so its kernels must have run before."""
        if self._enabled:
            try:
                self._captured[key] = self._device.capture(body)
            except Exception as error:
                self._enabled = False
                self._captured.clear()  # the failed graph may free a cuBLAS workspace that they use
                log.warning("SLOW PATH: a CUDA graph could not be captured, so steps run eagerly: %s", error)
