"""The main process's lines to its workers. It takes no part in their exchanges, so it can always end them all."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, cast

from batching.errors import ModelError, is_out_of_memory

log = logging.getLogger(__name__)

_ONLY_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
_DYING_S = 0.2  # a process's sockets close just before it can be seen to have ended


class Workers:
    def __init__(self, count: int, threads: int) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Connection] = []
        self._failure: str | None = None
        self._logged: dict[str, int] = {}  # by which rank first
        own = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        with tempfile.TemporaryFile() as meeting:  # torch's TCP store would listen on every address
            for rank in range(count):
                line, theirs = Pipe()
                with theirs:
                    shared = theirs.fileno(), meeting.fileno()
                    process = subprocess.Popen(
                        [sys.executable, "-Pm", f"{__package__}.rank", *map(str, (*shared, rank, count))],
                        stdin=subprocess.DEVNULL,
                        env=os.environ | _ONLY_LOOPBACK | own,
                        pass_fds=shared,
                        start_new_session=True,  # Ctrl-C is for the main process
                    )
                self._lines.append(line)
                self.processes.append(process)

    def tell(self, order: str, *given: object, wants_answer: bool = False) -> None:
        """Has every `Rank` call its method of that name."""
        if self._failure:
            raise ModelError(self._failure)
        message = pickle.dumps((order, given, wants_answer))
        for line in self._lines:
            with suppress(OSError):  # the next `ask` finds out why
                line.send_bytes(message)

    def ask(self, order: str, *given: object, report: Callable[..., None] | None = None) -> list[Any]:
        """The same, and waits for their answers."""
        self.tell(order, *given, wants_answer=True)
        answers: dict[int, Any] = {}
        while len(answers) < len(self._lines):
            for line in cast(list[Connection], wait(self._lines)):
                rank = self._lines.index(line)
                try:
                    kind, content = line.recv()
                except (EOFError, OSError):
                    kind, content = "failure", "it no longer answers"
                if kind == "answer":
                    answers[rank] = content
                elif kind == "progress":
                    if report and not rank:
                        report(*content)
                elif kind == "log":
                    if self._logged.setdefault(content[1], rank) == rank:
                        log.log(content[0], "%s", content[1])
                else:
                    self._fail(content if kind == "refusal" else self._cause(rank, content))
        return [answers[rank] for rank in sorted(answers)]

    def close(self) -> None:
        self._failure = self._failure or "Its tensor-parallel workers were stopped."
        for process in self.processes:
            process.kill()  # they hold nothing worth saving, and NCCL's own teardown can hang
        for process, line in zip(self.processes, self._lines, strict=True):
            process.wait()
            line.close()

    def _cause(self, witness: int, complaint: str) -> str:
        """When one dies, another may be the first to complain."""
        for rank, process in enumerate(self.processes):
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(_DYING_S)
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                return f"Tensor-parallel worker {rank} (process {process.pid}) {how}."
        if is_out_of_memory(RuntimeError(complaint)):  # in other words, or the engine would retry with these workers
            complaint = "its device is full. Lower --max-input-len or --cache-tokens."
        return f"Tensor-parallel worker {witness} failed: {complaint}"

    def _fail(self, cause: str) -> NoReturn:
        self._failure = cause
        self.close()
        raise ModelError(cause)
