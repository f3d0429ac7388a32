"""A loaded model: its runner, its scheduler, and the steps in flight between them."""

import asyncio
from collections import deque
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from batching.engine.channel import Channel
from batching.errors import ContextOverflow, ModelError
from batching.records import NO_TOKEN, Runner, StepPlan, StepResult, Weights
from batching.scheduling.scheduler import Scheduler
from batching.scheduling.sequence import Sequence

_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True, slots=True)
class _Step:
    launched: Future[None]
    collected: Future[StepResult] | None


class Resident:
    def __init__(self, weights: Weights, runner: Runner, device_thread: Executor) -> None:
        self.weights = weights
        self.runner = runner
        self.scheduler = Scheduler(runner.capacity, root=repr(weights).encode())
        self.sequences: dict[Channel, Sequence] = {}
        self._channels: dict[Sequence, Channel] = {}
        self._device_thread = device_thread
        self._steps: deque[_Step] = deque()

    def add(self, channel: Channel) -> None:
        if channel.request.max_tokens == 0:
            channel.finish("length")
            return
        try:
            sequence = self.scheduler.add(channel.request)
        except ContextOverflow as overflow:  # the context shrank during the load
            channel.fail(overflow)
        else:
            self.sequences[channel], self._channels[sequence] = sequence, channel

    def remove(self, channel: Channel) -> None:
        if sequence := self.sequences.pop(channel, None):
            del self._channels[sequence]
            self.scheduler.end(sequence)

    async def step(self) -> None:
        """Keep the device supplied, and retire one step."""
        while len(self._steps) < _STEPS_IN_FLIGHT and (plan := self.scheduler.plan()):
            launched = self._device_thread.submit(self._launch, plan)
            # A CPU's result is there when the launch returns, and must not queue behind the next launch.
            self._steps.append(_Step(launched, None if self.runner.asynchronous else self._collect(launched)))
        step = self._steps.popleft()
        result = await asyncio.wrap_future(step.collected or self._collect(step.launched))

        for output in self.scheduler.retire(result):
            channel = self._channels[output.sequence]
            channel.cached_tokens = output.sequence.cached_tokens or 0
            if output.token == NO_TOKEN:
                channel.fail(
                    ModelError("The model's logits are not finite. If it runs in float16, try another --dtype.")
                )
            else:
                channel.push(output.token, output.logprobs)
                if output.finish:
                    channel.finish(output.finish)
            if output.finish:
                self.remove(channel)

    def _launch(self, plan: StepPlan) -> None:
        self.runner.forward(plan)
        self.runner.sample(plan)

    def _collect(self, launched: Future[None]) -> Future[StepResult]:
        def collect() -> StepResult:
            launched.result()  # raises what the launch raised
            return self.runner.collect()

        return self._device_thread.submit(collect)
