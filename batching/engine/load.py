"""One load in progress: its way to the device thread, its progress bar, and the means to call it off."""

import logging
from collections.abc import Callable
from concurrent.futures import Executor

from rich import get_console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from batching.checkpoint.source import check_unchanged
from batching.errors import Unloaded
from batching.types.backend import Model, T
from batching.types.model import ModelInfo

log = logging.getLogger(__name__)

_STAGE_ENDS = 0.0, 0.8, 0.85, 0.95, 1.0  # weights, then on a GPU three stages for its kernels


class Load:
    def __init__(self, model: ModelInfo, device_thread: Executor, shows_bars: bool, devices: int = 1) -> None:
        self.model = model
        self.called_off = False
        self.stage, self.progress = "Making room", 0.0
        self._device_thread, self._devices, self._devices_done = device_thread, devices, 0
        self._bars = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True)
        self._bars.disable = not (shows_bars and get_console().is_terminal)
        self._stages: dict[str, TaskID] = {}

    def run(self, handle: Model) -> None:
        with self._bars:
            handle.load(self)
        check_unchanged(self.model.weights)

    def on_device(self, job: Callable[[], T]) -> T:
        return self._device_thread.submit(job).result()

    def report(self, stage: str, done: int, total: int) -> None:
        if self.called_off:
            raise Unloaded(f"The load of {self.model.name} was called off.")
        if not done and stage == next(iter(self._stages), None) and self._devices_done + 1 < self._devices:
            self._stages, self._devices_done = {}, self._devices_done + 1  # each device goes through the same stages
        if stage not in self._stages:
            self._stages[stage] = self._bars.add_task(stage)
        start, end = _STAGE_ENDS[min(len(self._stages), len(_STAGE_ENDS) - 1) - 1 :][:2]
        self.stage = stage
        self.progress = (self._devices_done + start + (end - start) * done / max(1, total)) / self._devices
        self._bars.update(self._stages[stage], completed=done, total=total)
        if self._bars.disable and (done == 0 or done * 4 // total > (done - 1) * 4 // total):
            log.info("%s: %d of %d", stage, done, total)
