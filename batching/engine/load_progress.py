"""One load in progress: its way to the device thread, its progress bars, and the means to cancel it."""

import logging
from collections.abc import Callable

from rich import get_console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from batching.checkpoint.source import check_unchanged
from batching.engine.device_thread import DeviceThread
from batching.errors import Unloaded
from batching.types.backend import Model, T
from batching.types.model import ModelInfo

log = logging.getLogger(__name__)

# The part of a load that each stage stands for: the weights, then on a GPU three stages for its kernels.
_STAGE_SPANS = (0.0, 0.8), (0.8, 0.85), (0.85, 0.95), (0.95, 1.0)


class LoadProgress:
    """A LoadProgress is the `LoadContext` of one load or wake, and tells the status how far that has come."""

    def __init__(self, model: ModelInfo, device: DeviceThread, is_wake: bool, shows_bars: bool, rounds: int) -> None:
        """Each pipeline stage of a split model is one round, and goes through the same stages."""
        self.is_wake = is_wake
        self.canceled = False
        self.stage = "Making room"
        self.progress = 0.0
        self._model = model
        self._device = device
        self._rounds = rounds
        self._rounds_done = 0
        self._bars = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True)
        self._bars.disable = not (shows_bars and get_console().is_terminal)
        self._stages: dict[str, TaskID] = {}  # of this round

    def read_weights(self, handle: Model) -> None:
        with self._bars:
            handle.load(self)
        check_unchanged(self._model.weights)

    def on_device(self, job: Callable[[], T]) -> T:
        return self._device.submit(job).result()

    def report(self, stage: str, done: int, total: int) -> None:
        if self.canceled:
            raise Unloaded(f"The load of {self._model.name} was called off.")
        starts_over = done == 0 and stage == next(iter(self._stages), None)
        if starts_over and self._rounds_done + 1 < self._rounds:
            self._stages = {}
            self._rounds_done += 1
        if stage not in self._stages:
            self._stages[stage] = self._bars.add_task(stage)

        start, end = _STAGE_SPANS[min(len(self._stages), len(_STAGE_SPANS)) - 1]
        round_progress = start + (end - start) * done / max(1, total)
        self.stage = stage
        self.progress = (self._rounds_done + round_progress) / self._rounds
        self._bars.update(self._stages[stage], completed=done, total=total)
        if self._bars.disable and _begins_quarter(done, total):
            log.info("%s: %d of %d", stage, done, total)


def _begins_quarter(done: int, total: int) -> bool:
    return done == 0 or done * 4 // total > (done - 1) * 4 // total
