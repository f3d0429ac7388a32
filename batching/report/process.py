"""Starts a part's process, listens to it, and ends it with all that it has started."""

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

from batching.report.messages import Order
from batching.report.parts import ROOT

_SECRET_NAMES = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASSWORD|CREDENTIAL|_PROXY", re.IGNORECASE)
_LAST_WORDS_S = 1
_SHOWN_LINES = 40
_MOST_MESSAGE_BYTES = 16 << 20


class Ended(Exception):
    """The process ended before its next message. The text says how, with the end of its output."""


class PartProcess:
    """This is the report's end of the line to one process."""

    def __init__(self, process: asyncio.subprocess.Process, output: IO[bytes]) -> None:
        self._process, self._output = process, output
        self._heard_bytes = 0

    async def listen(self, deadline: float) -> bytes:
        """The next message. Raises TimeoutError at the deadline."""
        assert self._process.stdout
        async with asyncio.timeout(deadline - time.monotonic()):
            line = await self._process.stdout.readline()
            if not line.endswith(b"\n"):
                status = await self._process.wait()
                how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with status {status}"
                raise Ended(f"its process {how}\n{self._recent_output()}")
        self._heard_bytes = os.fstat(self._output.fileno()).st_size
        return line

    async def interrupt(self) -> str:
        """Returns its output since the last message, which ends with where its threads were."""
        with suppress(ProcessLookupError, TimeoutError):
            self._process.terminate()
            await asyncio.wait_for(self._process.wait(), _LAST_WORDS_S)
        return self._recent_output()

    def _recent_output(self) -> str:
        self._output.seek(self._heard_bytes)
        lines = self._output.read().decode(errors="replace").splitlines()
        # Python's dump of a crash lists the innermost call first, and a traceback lists it last.
        lines = [line for line in lines if line and not line.startswith("Extension modules:")]
        if len(lines) > _SHOWN_LINES:
            lines[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = ["..."]
        return "\n".join(lines)


@asynccontextmanager
async def start(order: Order, concurrent: bool) -> AsyncIterator[PartProcess]:
    with tempfile.TemporaryFile("a+b") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "batching.report.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=output,
            cwd=ROOT,  # in a clone, this makes `benchmarks` importable
            env=_environment(order, concurrent),
            start_new_session=True,
            limit=_MOST_MESSAGE_BYTES,
        )
        try:
            assert process.stdin
            process.stdin.write(order.model_dump_json().encode() + b"\n")
            process.stdin.close()
            yield PartProcess(process, output)
        finally:
            _kill_with_children(process.pid)
            with suppress(TimeoutError):  # a process that is stuck in the driver does not end
                await asyncio.wait_for(process.wait(), _LAST_WORDS_S)


def _environment(order: Order, concurrent: bool) -> dict[str, str]:
    """What a process does not know, it cannot print. A server without BATCHING_API_KEY also asks for no key."""
    kept = {name: value for name, value in os.environ.items() if not _SECRET_NAMES.search(name)}
    kept["HF_HUB_OFFLINE"] = "1"
    kept["TMPDIR"] = str(order.scratch)  # a process that is killed deletes nothing
    if concurrent:
        kept["OMP_NUM_THREADS"] = "1"
    return kept


def _kill_with_children(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError, psutil.Error):
        if sys.platform == "win32":
            leader = psutil.Process(pid)
            for process in (*leader.children(recursive=True), leader):
                process.kill()
        else:
            os.killpg(pid, signal.SIGKILL)  # this also finds the server of a part that has crashed
