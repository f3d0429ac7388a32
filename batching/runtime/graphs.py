"""Replays each form of launch from a graph, once it has run."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable

from batching.errors import is_out_of_memory
from batching.runtime.device import Device, Replay

log = logging.getLogger(__name__)

_RUNS_BETWEEN_ATTEMPTS = 200  # at a capture that found no memory


class Graphs:
    """One runner's graphs on one device."""

    def __init__(self, device: Device, enabled: bool) -> None:
        self.replays = 0
        self.enabled = enabled
        self._device = device
        # A CPU does no other work while it captures, which pays off only after a few replays.
        self._runs, self._runs_before_capture = Counter[Hashable](), 1 if device.tuned else 4
        self._captured = device.graphs.setdefault(self, {})
        self._has_lacked_memory = False
        # Captured before any other, as it sizes the pool that the others then fit into.
        self.largest: tuple[Hashable, Callable[[], None]] | None = None

    def run(self, key: Hashable, body: Callable[[], None], worthwhile: bool = True) -> None:
        """For one key, `body` must always make the same launches on the same buffers."""
        if replay := self._captured.get(key):
            self.replays += 1
            self._device.launches["graph"] += 1
            replay()
            return
        self._device.launches["eager"] += 1
        body()
        if worthwhile:
            self._runs[key] += 1
        if self._runs[key] < self._runs_before_capture:
            return
        # The device works on that run meanwhile.
        if self.largest and self._runs[self.largest[0]] >= 0:  # unless it is waiting for another attempt
            self._capture(*self.largest)
        if self._runs[key] >= 0:
            self._capture(key, body)

    def _capture(self, key: Hashable, body: Callable[[], None]) -> None:
        if not self.enabled or key in self._captured:
            return
        try:
            self._captured[key] = self._capture_with_room(body)
        except Exception as error:
            if is_out_of_memory(error):
                self._runs[key] = -_RUNS_BETWEEN_ATTEMPTS
                if not self._has_lacked_memory:
                    log.warning("SLOW PATH: some steps run eagerly until there is memory for their graphs: %s", error)
                self._has_lacked_memory = True
            else:
                self.enabled = False
                self._device.drop_graphs()
                log.warning("SLOW PATH: a graph could not be captured, so steps run eagerly: %s", error)

    def _capture_with_room(self, body: Callable[[], None]) -> Replay | None:
        try:
            return self._device.capture(body)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # During a capture, the allocator cannot give back the blocks that eager steps have left in its cache.
        self._device.release_memory()
        return self._device.capture(body)
