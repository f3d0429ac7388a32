"""CUDA graph capture and replay. On a CPU, a recording of kernel calls plays the part of a graph."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable

from batching.errors import is_out_of_memory
from batching.logs import WarnOnce
from batching.runtime.device import Device, Replay

log = logging.getLogger(__name__)

RUNS_BETWEEN_ATTEMPTS = 200  # at a capture that found no memory

Launches = Callable[[], None]


class GraphCache:
    """A GraphCache holds one runner's graphs on one device. It runs a step eagerly, captures it, and then replays."""

    def __init__(self, device: Device, enabled: bool) -> None:
        self.enabled = enabled
        self.replays = 0
        self._device = device
        self._graphs = device.graphs.setdefault(self, {})
        self._eager_runs = Counter[Hashable]()  # negative while a key waits for another attempt
        # A CPU does no other work while it captures, which pays off only after a few replays.
        self._runs_before_capture = 1 if device.is_gpu else 4
        self._largest: tuple[Hashable, Launches] | None = None
        self._warn_once = WarnOnce(log)

    def set_largest(self, key: Hashable, body: Launches) -> None:
        """This graph is captured before any other, as it sizes the memory pool that the others then fit into."""
        self._largest = key, body

    def run(self, key: Hashable, body: Launches, worth_capturing: bool = True) -> None:
        """For one key, `body` must always make the same launches on the same buffers."""
        if graph := self._graphs.get(key):
            self._replay_cuda_graph(graph)
            return
        self._device.launches["eager"] += 1
        body()
        if worth_capturing:
            self._eager_runs[key] += 1
        if self._eager_runs[key] >= self._runs_before_capture:
            # The device works on the eager run meanwhile.
            if self._largest:
                self._capture_cuda_graph(*self._largest)
            self._capture_cuda_graph(key, body)

    def _replay_cuda_graph(self, graph: Replay) -> None:
        self.replays += 1
        self._device.launches["graph"] += 1
        graph()

    def _capture_cuda_graph(self, key: Hashable, body: Launches) -> None:
        if not self.enabled or key in self._graphs or self._eager_runs[key] < 0:
            return
        try:
            self._graphs[key] = self._capture_with_retry(body)
        except Exception as error:
            if is_out_of_memory(error):
                self._eager_runs[key] = -RUNS_BETWEEN_ATTEMPTS
                message = f"SLOW PATH: some steps run eagerly until there is memory for their graphs: {error}"
                self._warn_once(message, topic="out of memory")
            else:
                self.enabled = False
                self._device.drop_graphs()
                log.warning("SLOW PATH: a graph could not be captured, so steps run eagerly: %s", error)

    def _capture_with_retry(self, body: Launches) -> Replay | None:
        try:
            return self._device.capture(body)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # During a capture, the allocator cannot give back the blocks that eager steps have left in its cache.
        self._device.release_memory()
        return self._device.capture(body)
