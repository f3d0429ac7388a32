"""Starts a worker process, reads its messages, and ends it with all that it has started."""

import asyncio
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO

import psutil

from batching.report.messages import CHECK_BEGINS, WorkerTask
from batching.report.parts import ROOT

_SECRET_NAMES = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_PROXY", re.IGNORECASE)
EXIT_GRACE_S = 1
_SHOWN_LINES = 40
_MOST_MESSAGE_BYTES = 16 << 20


class WorkerExited(Exception):
    """The worker ended before its next message. The text says how, with the end of its output."""


class WorkerProcess:
    """A WorkerProcess is the supervisor's handle on one worker, with the file that takes its output."""

    def __init__(self, process: asyncio.subprocess.Process, output: IO[bytes]) -> None:
        self._process = process
        self._output = output

    async def receive(self, deadline: float) -> bytes:
        """The next message. Raises TimeoutError at the deadline."""
        assert self._process.stdout
        async with asyncio.timeout(deadline - time.monotonic()):
            line = await self._process.stdout.readline()
            if not line.endswith(b"\n"):
                status = await self._process.wait()
                how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with status {status}"
                raise WorkerExited(f"its process {how}\n{self._recent_output()}")
        return line

    async def interrupt(self) -> str:
        """Returns the output of its last check, which ends with its threads' stack traces."""
        with suppress(ProcessLookupError, TimeoutError):
            self._process.terminate()
            await asyncio.wait_for(self._process.wait(), EXIT_GRACE_S)
        return self._recent_output()

    def _recent_output(self) -> str:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")
        lines = output.rpartition(CHECK_BEGINS)[2].splitlines()
        # Python's dump of a crash lists the innermost call first, and a traceback lists it last.
        lines = [line for line in lines if line and not line.startswith("Extension modules:")]
        if len(lines) > _SHOWN_LINES:
            lines[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = ["..."]
        return "\n".join(lines)


@asynccontextmanager
async def start_worker(task: WorkerTask, concurrent: bool) -> AsyncIterator[WorkerProcess]:
    with tempfile.TemporaryFile("a+b") as output:
        command = sys.executable, "-m", "batching.report.worker"
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=output,
            cwd=ROOT,  # in a clone, this makes `benchmarks` importable
            env=_environment(task, concurrent),
            start_new_session=True,
            limit=_MOST_MESSAGE_BYTES,
        )
        try:
            assert process.stdin
            process.stdin.write(task.model_dump_json().encode() + b"\n")
            process.stdin.close()
            yield WorkerProcess(process, output)
        finally:
            _kill_with_children(process.pid)
            with suppress(TimeoutError):  # a process that is stuck in the driver does not end
                await asyncio.wait_for(process.wait(), EXIT_GRACE_S)


def _environment(task: WorkerTask, concurrent: bool) -> dict[str, str]:
    """What a process does not know, it cannot print. A server without BATCHING_API_KEY also asks for no key."""
    environment = {name: value for name, value in os.environ.items() if not _SECRET_NAMES.search(name)}
    environment["HF_HUB_OFFLINE"] = "1"
    environment["TMPDIR"] = str(task.scratch)  # a process that is killed deletes nothing
    if concurrent:
        environment["OMP_NUM_THREADS"] = "1"
    return environment


def _kill_with_children(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError, psutil.Error):
        if sys.platform == "win32":
            leader = psutil.Process(pid)
            for process in (*leader.children(recursive=True), leader):
                process.kill()
        else:
            os.killpg(pid, signal.SIGKILL)  # this also finds the server of a part that has crashed
