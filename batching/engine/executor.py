"""Runs a model's steps on the device thread, with the next one queued before the last one's result is read."""

import asyncio
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from batching.engine.device_thread import DeviceThread
from batching.types.backend import Runner
from batching.types.step import StepPlan, StepResult

_MAX_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True, slots=True)
class _StepInFlight:
    """A _StepInFlight is a step that has been submitted, and whose result has not been read."""

    launched: Future[None]
    collected: Future[StepResult] | None  # None until its result is asked for


class Executor:
    """An Executor keeps two steps in flight, so that the device never waits for the scheduler."""

    def __init__(self, runner: Runner, device: DeviceThread) -> None:
        self._runner = runner
        self._device = device
        self._steps: deque[_StepInFlight] = deque()  # oldest first

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= _MAX_STEPS_IN_FLIGHT

    def execute_model(self, plan: StepPlan) -> None:
        """Submit the forward pass and the sampling of one step. It does not wait for them."""
        previous = self._steps[-1].launched if self._steps else None
        launched = self._device.submit(self._launch, plan, previous)
        # A CPU's result is there when the launch returns, and must not queue behind the next launch.
        collected = None if self._runner.asynchronous else self._device.submit(self._collect, launched)
        self._steps.append(_StepInFlight(launched, collected))

    async def next_output(self) -> StepResult:
        """Wait for the oldest step in flight."""
        step = self._steps.popleft()
        collected = step.collected or self._device.submit(self._collect, step.launched)
        return await asyncio.wrap_future(collected)

    def discard_steps(self) -> None:
        self._steps.clear()

    def _launch(self, plan: StepPlan, previous: Future[None] | None) -> None:
        if previous:
            previous.result()  # after a step that stopped halfway, this one would index out of bounds
        self._runner.forward(plan)
        self._runner.sample(plan)

    def _collect(self, launched: Future[None]) -> StepResult:
        launched.result()  # raises what the launch raised
        return self._runner.collect()
