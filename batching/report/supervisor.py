"""Runs the parts within their time, and goes on after one that crashes or hangs. It never touches the GPU."""

import asyncio
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from batching import __version__
from batching.errors import BatchingError
from batching.report import process
from batching.report.document import Document
from batching.report.messages import Facts, Order, Outcome, Plan, Verdict
from batching.report.parts import DEFAULT_MINUTES, IS_CLONE, MACHINE, STAGES, Part, Stage

_PROCESS_HOST_BYTES, _PROCESS_GPU_BYTES = 2 << 30, 1 << 30
_PREPARE_BYTES = 7 << 30  # writing the 8B models, and loading a few of their layers
_NEEDS_CLONE = "it needs tests/ and benchmarks/, which a wheel lacks. Run `python server.py --gpu-report` in a clone"
_NO_TIME = "Compiled kernels are kept, so a second report gets further. See also --report-minutes."


@dataclass(frozen=True, slots=True)
class Options:
    """These are the user's choices for one report."""

    file: Path
    device: str | None = None
    peer: str | None = None
    minutes: float = DEFAULT_MINUTES
    parts: Sequence[str] = ()  # none means all


def write_report(options: Options, stages: Sequence[Stage] = STAGES, machine: Stage = MACHINE) -> int:
    """Returns the exit status."""
    try:
        file = options.file.open("w", encoding="utf-8")
    except OSError as error:
        raise BatchingError(f"Cannot write the report: {error}") from None
    with file, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        document = Document(file, options.peer)
        document.write(f"GPU report of batching {__version__}, {time.strftime('%Y-%m-%d', time.gmtime())}")
        if options.device == "cpu":
            document.write("This is a rehearsal on the CPU, with small shapes. It says nothing about a GPU.")
        if options.parts:
            document.write(f"Only these parts were asked for: {', '.join(options.parts)}.")
        document.write("")
        try:
            asyncio.run(Supervisor(options, document, Path(scratch)).run(machine, stages))
        except (KeyboardInterrupt, asyncio.CancelledError):
            document.add("report", "the rest", Verdict.NOT_RUN, "the report was interrupted")
        return document.conclude()


class Supervisor:
    """It holds one report's clock, and starts each part's processes."""

    def __init__(self, options: Options, document: Document, scratch: Path) -> None:
        self._options, self._document, self._scratch = options, document, scratch
        self._facts = Facts(device=options.device)
        self._began = time.monotonic()
        self._time_scale = options.minutes / DEFAULT_MINUTES

    async def run(self, machine: Stage, stages: Sequence[Stage]) -> None:
        task = asyncio.current_task()
        assert task
        # The parts have sessions of their own, so they end only if this process gets to end them.
        with suppress(NotImplementedError, AttributeError):  # on Windows
            for number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await self._run_stage(machine)
        for stage in stages:
            wanted = (part for part in stage.parts if not self._options.parts or part.name in self._options.parts)
            runnable = []
            for part in wanted:
                if part.needs_clone and not IS_CLONE:
                    self._document.add(part.name, "all checks", Verdict.NOT_RUN, _NEEDS_CLONE)
                elif not self._facts.free_bytes:
                    self._document.add(part.name, "all checks", Verdict.NOT_RUN, "there is no device to run them on")
                else:
                    runnable.append(part)
            await self._run_stage(replace(stage, parts=tuple(runnable)))

    async def _run_stage(self, stage: Stage) -> None:
        width = self._room_for_processes() if stage.concurrent else 1
        places = asyncio.Semaphore(width)
        stage_deadline = self._began + stage.ends_s * self._time_scale

        async def run_share(part: Part, first: int, step: int) -> None:
            async with places:
                deadline = min(stage_deadline, time.monotonic() + part.budget_s * self._time_scale)
                next_check: int | None = first
                while next_check is not None:
                    order = Order(
                        function=part.function,
                        first=next_check,
                        step=step,
                        facts=self._facts,
                        peer=self._options.peer,
                        scratch=self._scratch,
                    )
                    next_check = await self._run_process(part, order, deadline, stage.concurrent)

        async with asyncio.TaskGroup() as group:
            for part in stage.parts:
                step = min(part.processes, width)
                for first in range(step):
                    group.create_task(run_share(part, first, step))

    def _room_for_processes(self) -> int:
        if self._facts.device == "cpu":
            return 1  # a rehearsal compiles nothing, so more would only add their starts
        on_host = (psutil.virtual_memory().available - _PREPARE_BYTES) // _PROCESS_HOST_BYTES
        on_gpu = (self._facts.free_bytes - _PREPARE_BYTES) // _PROCESS_GPU_BYTES
        return max(1, min(psutil.cpu_count() or 1, on_host, on_gpu))

    async def _run_process(self, part: Part, order: Order, deadline: float, concurrent: bool) -> int | None:
        """Returns the check with which a new process is to go on, if this one was lost before its last."""
        if time.monotonic() >= deadline:
            self._document.add(part.name, "checks not begun", Verdict.NOT_RUN, f"time ran out. {_NO_TIME}")
            return None
        async with process.start(order, concurrent) as running:
            message = await self._listen(running, part, "its start", deadline)
            if message is None:
                return None
            names = Plan.model_validate_json(message).checks
            for done, name in enumerate(names, 1):
                message = await self._listen(running, part, name, deadline)
                if message is not None:
                    outcome = Outcome.model_validate_json(message)
                    self._facts = outcome.facts
                    self._document.add(part.name, name, outcome.verdict, outcome.detail)
                    if not outcome.is_last:
                        continue
                if done == len(names):
                    return None
                if time.monotonic() < deadline:
                    return order.first + done * order.step
                for left in names[done:]:
                    self._document.add(part.name, left, Verdict.NOT_RUN, "time ran out")
                return None
        return None

    async def _listen(self, running: process.PartProcess, part: Part, check: str, deadline: float) -> bytes | None:
        """None if the process was lost, which the document then says."""
        began = time.monotonic()
        hung_at = began + part.check_s * self._time_scale
        try:
            return await running.listen(min(deadline, hung_at))
        except process.Ended as ending:
            self._document.add(part.name, check, Verdict.FAILED, str(ending))
        except TimeoutError:
            waited = f"{time.monotonic() - began:.0f} s"
            output = await running.interrupt()
            if hung_at <= deadline:
                self._document.add(part.name, check, Verdict.FAILED, f"it hung, and was ended after {waited}\n{output}")
            else:
                self._document.add(part.name, check, Verdict.NOT_RUN, f"time ran out after {waited}. {_NO_TIME}")
        return None
