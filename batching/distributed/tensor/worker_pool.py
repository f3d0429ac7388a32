"""Starts the tensor-parallel worker processes, and calls their methods."""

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
from batching.logs import WarnOnce

log = logging.getLogger(__name__)

_ONLY_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
_EXIT_WAIT_S = 0.2  # a process's sockets close just before it can be seen to have ended


class WorkerPool:
    """A WorkerPool is the main process's handle on its Workers.

    The main process takes no part in their collectives, so it can always end them all.
    """

    def __init__(self, count: int, threads: int) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._failure: str | None = None
        environment = os.environ | _ONLY_LOOPBACK
        environment |= {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        with tempfile.TemporaryFile() as rendezvous_file:  # torch's TCP store would listen on every address
            for rank in range(count):
                connection, worker_end = Pipe()
                with worker_end:
                    descriptors = worker_end.fileno(), rendezvous_file.fileno()
                    process = subprocess.Popen(
                        [sys.executable, "-Pm", f"{__package__}.worker", *map(str, (*descriptors, rank, count))],
                        stdin=subprocess.DEVNULL,
                        env=environment,
                        pass_fds=descriptors,
                        start_new_session=True,  # Ctrl-C is for the main process
                    )
                self._connections.append(connection)
                self.processes.append(process)

    def broadcast(self, method: str, *arguments: object, wants_result: bool = False) -> None:
        """Have every Worker call its method of that name."""
        if self._failure:
            raise ModelError(self._failure)
        message = pickle.dumps((method, arguments, wants_result))
        for connection in self._connections:
            with suppress(OSError):  # the next `collective_rpc` finds out why
                connection.send_bytes(message)

    def collective_rpc(self, method: str, *arguments: object, report: Callable[..., None] | None = None) -> list[Any]:
        """The same, and wait for their results. `report` gets the first rank's progress."""
        self.broadcast(method, *arguments, wants_result=True)
        results: dict[int, Any] = {}
        log_once: dict[int, WarnOnce] = {}  # by level; the ranks mostly log the same lines
        while len(results) < len(self._connections):
            for connection in cast(list[Connection], wait(self._connections)):
                rank = self._connections.index(connection)
                try:
                    kind, content = connection.recv()
                except (EOFError, OSError):
                    kind, content = "failure", "it no longer answers"
                if kind == "result":
                    results[rank] = content
                elif kind == "progress":
                    if report and rank == 0:
                        report(*content)
                elif kind == "log":
                    level, line = content
                    log_once.setdefault(level, WarnOnce(log, level))(line)
                elif kind == "refusal":
                    self._fail(content)
                else:
                    self._fail(self._explain_failure(rank, content))
        return [results[rank] for rank in sorted(results)]

    def close(self) -> None:
        self._failure = self._failure or "Its tensor-parallel workers were stopped."
        for process in self.processes:
            process.kill()  # they hold nothing worth saving, and NCCL's own teardown can hang
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.wait()
            connection.close()

    def _explain_failure(self, reporting_rank: int, error: str) -> str:
        """When one dies, another may be the first to report an error."""
        for rank, process in enumerate(self.processes):
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(_EXIT_WAIT_S)
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                return f"Tensor-parallel worker {rank} (process {process.pid}) {how}."
        if is_out_of_memory(RuntimeError(error)):  # reworded, or the engine would retry with these workers
            error = "its device is full. Lower --max-input-len or --cache-tokens."
        return f"Tensor-parallel worker {reporting_rank} failed: {error}"

    def _fail(self, cause: str) -> NoReturn:
        self._failure = cause
        self.close()
        raise ModelError(cause)
