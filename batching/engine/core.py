"""A model that is ready to run: its runner, its scheduler, and the loop that keeps steps in flight between them."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

from batching.engine.device_thread import DeviceThread
from batching.engine.lora_slots import LoRASlotManager
from batching.engine.output_collector import OutputCollector
from batching.errors import DeviceLost, InvalidRequest, ModelError, is_out_of_memory
from batching.scheduling.kv_cache.offloader import KVOffloader
from batching.scheduling.kv_cache.prompt_store import PromptStore
from batching.scheduling.scheduler import MOST_SHRINKS, Scheduler
from batching.scheduling.sequence import SequenceState
from batching.types.backend import Runner, SupportsGraphCapture
from batching.types.step import NO_TOKEN, StepPlan, StepResult

log = logging.getLogger(__name__)

_STEPS_IN_FLIGHT = 2
_QUIET_S = 0.2
_STUCK_ON_A_GPU_S, _STUCK_ON_A_CPU_S = 60, 600
_NOT_FINITE = "The model's logits are not finite. If it runs in float16, try another --dtype."


@dataclass(slots=True)
class Shared:
    """What all residents have in common."""

    device: DeviceThread
    store: PromptStore
    clock: Callable[[], float]
    on_idle: Callable[[], None]
    requeue: Callable[[OutputCollector], None]
    owns_process: bool = False  # and so its garbage collector and its terminal
    speculates: bool = False
    steps: int = 0  # retired, of all models
    generated_tokens: int = 0
    preemptions: int = 0
    guesses: dict[str, int] = field(default_factory=lambda: {"accepted": 0, "rejected": 0})


@dataclass(frozen=True, slots=True)
class _Step:
    plan: StepPlan
    launched: Future[None]
    collected: Future[StepResult] | None


class EngineCore:
    def __init__(self, runner: Runner, cache_root: bytes, shared: Shared, shrinks: int) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.capacity, cache_root, shrinks)
        self.sequences: dict[OutputCollector, SequenceState] = {}
        self.ready_at = self.active_at = shared.clock()
        self.broken = self.out_of_memory = False
        self._shared, self._offloader = shared, KVOffloader(self.scheduler.cache, runner, shared.store, shared.device)
        self._channels: dict[SequenceState, OutputCollector] = {}
        self._steps: deque[_Step] = deque()
        self._restoring: asyncio.Task[None] | None = None
        self._has_stepped = self._closing = False
        self._steps_when_quiet = shared.steps
        self.grace_began: float | None = None  # while it drains, and others wait for that
        self._wake = asyncio.Event()
        self._turns = LoRASlotManager(runner, shared.device, self._wake.set)
        self._task = asyncio.create_task(self._run())

    @property
    def channels(self) -> list[OutputCollector]:
        return [*self.sequences, *self._turns.waiting]

    @property
    def waiters(self) -> list[OutputCollector]:
        return self.channels

    @property
    def idle(self) -> bool:
        return self.broken or (self.scheduler.idle and not self._restoring and self._turns.idle)

    @property
    def stuck(self) -> bool:
        patience_s = _STUCK_ON_A_GPU_S if self.runner.asynchronous else _STUCK_ON_A_CPU_S
        return not self.idle and self._shared.clock() - self.active_at > patience_s

    def add(self, channel: OutputCollector) -> None:
        if self.idle:
            self.active_at = self._shared.clock()
        if adapter := channel.request.adapter:
            self._turns.add(channel, adapter)
        else:
            self._schedule(channel)

    def _schedule(self, channel: OutputCollector) -> None:
        if channel.request.max_tokens == 0:
            channel.finish("length")
            return
        try:
            sequence = self.scheduler.add(channel.request, channel.interrupted)
        except InvalidRequest as error:  # the sizes of the context and of a step are known only after the load
            channel.fail(error)
        else:
            sequence.restorable = bool(self._offloader.missing(sequence))
            self.sequences[channel], self._channels[sequence] = sequence, channel
            self._wake.set()

    def remove(self, channel: OutputCollector) -> None:
        self._turns.remove(channel)
        if sequence := self.sequences.pop(channel, None):
            del self._channels[sequence]
            self.scheduler.end(sequence)
            self._wake.set()

    def recall(self) -> list[OutputCollector]:
        """Take back the requests that have not begun. Some always get to begin, or two models could swap for ever."""
        waiting = self.scheduler.waiting if self._has_stepped else ()
        channels = [self._channels[sequence] for sequence in waiting if sequence.cached_tokens is None]
        channels += self._turns.waiting if self._has_stepped else ()
        for channel in channels:
            self.remove(channel)
        return channels

    def interrupt_background(self) -> None:
        """Only replies that have grown here, so that each finishes however often the models swap."""
        for channel, sequence in list(self.sequences.items()):
            before = channel.interrupted.tokens if channel.interrupted else channel.request.prompt
            if channel.request.priority and len(sequence.tokens) > len(before):
                self._interrupt(channel)

    def pause_overdue_replies(self, grace_s: float) -> bool:
        """Whether it did. Computing again what an earlier pause lost does not count, so every turn gains tokens."""
        now = self._shared.clock()
        if self.grace_began is None or self._is_catching_up():
            self.grace_began = now
        if now - self.grace_began < grace_s or not self.channels:
            return False
        log.info("Pausing %d replies that outlasted --swap-grace. They go on later.", len(self.channels))
        for channel in self.channels:
            self._interrupt(channel)
        return True

    def _is_catching_up(self) -> bool:
        running = self.scheduler.running
        return not running or any(each.computed_tokens <= self._channels[each].computed_before for each in running)

    async def close(self) -> None:
        """Once its requests have ended: save the prompt cache, and give back the memory."""
        self._closing = True
        self._wake.set()
        await asyncio.shield(self._task)
        await self._shared.device.run(self.runner.close)

    async def _run(self) -> None:
        was_quiet = False
        try:
            while True:
                self._wake.clear()
                scheduler = self.scheduler
                for channel in self._turns.ready(chain(scheduler.waiting, scheduler.running, scheduler.leaving)):
                    self._schedule(channel)
                self._restore_next()
                self._launch_steps()
                if self._steps:
                    was_quiet = False
                    await self._retire(self._steps.popleft())
                    continue
                if self.idle:
                    self._shared.on_idle()
                    if not (was_quiet or self._closing):  # a save would hold up a client's next request
                        was_quiet = await self._stays_quiet()
                        continue
                    if await self._offloader.save_some():
                        await asyncio.sleep(0)
                        continue
                    if self._closing:
                        return
                    if await self._capture_ahead():
                        continue
                await self._wake.wait()
        except Exception as error:
            self._break(error)

    def _break(self, error: Exception) -> None:
        """The device's buffers are in an unknown state. The engine rebuilds them smaller, or unloads the model."""
        self.broken, lost = True, isinstance(error, DeviceLost)
        self.out_of_memory = is_out_of_memory(error) and not lost
        self._steps.clear()  # their errors hold the tensors of the step
        if self._restoring:
            self._restoring.cancel()
        if self.out_of_memory:
            log.warning("A step ran out of memory: %s", error)
            culprit = self.scheduler.suspect if self.scheduler.shrinks == MOST_SHRINKS else None
            for channel in self.channels:
                if culprit and self.sequences.get(channel) is culprit:
                    channel.fail(ModelError(f"This request runs out of memory even in small steps: {error}"))
                else:
                    self._interrupt(channel)
        elif not lost:  # the engine answers for that
            log.exception("A step failed, so the model is unloaded.")
            for channel in self.channels:
                channel.fail(ModelError(f"The model failed while running: {error}"))
        self._shared.on_idle()

    def _interrupt(self, channel: OutputCollector) -> None:
        if channel in self.sequences:
            channel.interrupted = self.sequences[channel]
            channel.computed_before = max(channel.computed_before, channel.interrupted.computed_tokens)
        self.remove(channel)
        self._shared.requeue(channel)

    async def _stays_quiet(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), _QUIET_S)
        return not self._wake.is_set()

    async def _capture_ahead(self) -> bool:
        """Capture one graph, unless that would stall another model's streams. False once none is left."""
        runner, shared = self.runner, self._shared
        if not isinstance(runner, SupportsGraphCapture) or not runner.has_graphs_to_capture:
            return False
        if self._steps_when_quiet == shared.steps:
            await shared.device.run(runner.capture_next)
        else:
            self._steps_when_quiet = shared.steps
            await self._stays_quiet()
        return True

    def _restore_next(self) -> None:
        """The first in line gets its tokens back from the store, while the running ones go on."""
        if self._restoring and self._restoring.done():
            self._restoring.result()
            self._restoring = None
        first = self.scheduler.fairness.next_waiting()
        if first and first.restorable and not self._restoring and self.scheduler.cache.could_hold(first):
            self._restoring = asyncio.create_task(self._restore(first))
            self._restoring.add_done_callback(lambda task: self._wake.set())

    async def _restore(self, sequence: SequenceState) -> None:
        await self._offloader.restore(sequence)
        sequence.restorable = False

    def _launch_steps(self) -> None:
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        while len(self._steps) < _STEPS_IN_FLIGHT and (plan := scheduler.plan()):
            for sequence in islice(reversed(scheduler.running), len(plan.admissions)):
                self._channels[sequence].begin(sequence.cached_tokens or 0)
            launched = self._shared.device.submit(self._launch, plan, self._steps[-1].launched if self._steps else None)
            # A CPU's result is there when the launch returns, and must not queue behind the next launch.
            self._steps.append(_Step(plan, launched, None if self.runner.asynchronous else self._collect(launched)))
            self._has_stepped = True
        self._shared.preemptions += scheduler.preemptions - preemptions

    async def _retire(self, step: _Step) -> None:
        result = await asyncio.wrap_future(step.collected or self._collect(step.launched))
        outputs = self.scheduler.retire(result)
        if step.plan.stepwise:
            accepted = sum(len(tokens[1:]) for tokens in result.tokens)
            self._shared.guesses["accepted"] += accepted
            self._shared.guesses["rejected"] += sum(len(work.draft) for work in step.plan.work) - accepted
        self.active_at = self._shared.clock()
        self._shared.steps += 1
        self._shared.generated_tokens += len(outputs)
        for output in outputs:
            channel = self._channels[output.sequence]
            if output.token == NO_TOKEN:
                channel.fail(output.failure or ModelError(_NOT_FINITE))
            else:
                if not channel.started:
                    channel.report_prompt(output.sequence.prompt_logprobs, output.vector)
                channel.push(output.token, output.logprobs)
                if output.finish:
                    channel.finish(output.finish)
            if output.finish or (output.logprobs and channel.has_failed):
                self.remove(channel)

    def _launch(self, plan: StepPlan, previous: Future[None] | None) -> None:
        if previous:
            previous.result()  # after a step that stopped halfway, this one would index out of bounds
        self.runner.forward(plan)
        self.runner.sample(plan)

    def _collect(self, launched: Future[None]) -> Future[StepResult]:
        def collect() -> StepResult:
            launched.result()  # raises what the launch raised
            return self.runner.collect()

        return self._shared.device.submit(collect)
