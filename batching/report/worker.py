"""A worker process of the report. It reads a WorkerTask, and runs its checks one after another."""

import faulthandler
import logging
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable

from batching.report.checks import CheckFailed, Checks, CheckSkipped, Setup
from batching.report.messages import CHECK_BEGINS, Outcome, Plan, Verdict, WorkerTask

_TRACEBACK_FRAMES = 8


class _WarningCollector(logging.Handler):
    """This handler collects what the server would have logged as a warning."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def _run_check(check: Callable[[], str]) -> tuple[Verdict, str]:
    warnings = _WarningCollector()
    logging.getLogger("batching").addHandler(warnings)
    try:
        verdict, detail = Verdict.OK, check()
    except CheckFailed as error:
        verdict, detail = Verdict.FAILED, str(error)
    except CheckSkipped as error:
        verdict, detail = Verdict.NOT_RUN, str(error)
    except Exception as error:
        verdict = Verdict.FAILED
        detail = f"it raised {type(error).__name__}\n{traceback.format_exc(-_TRACEBACK_FRAMES)}"
    logging.getLogger("batching").removeHandler(warnings)
    # A reference that stands in for a kernel gives right results, and so would hide the kernel's fault.
    if any("SLOW PATH" in line for line in warnings.lines):
        verdict = Verdict.FAILED
    return verdict, "\n".join([detail, *dict.fromkeys(warnings.lines)])


def _cuda_fault() -> str | None:
    """After a fault, every CUDA call of the process fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


def main() -> None:
    # Libraries print too, so the messages get a descriptor that nothing else knows.
    messages = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGTERM, chain=True)  # says where a hung check was

    task = WorkerTask.model_validate_json(sys.stdin.readline())
    setup = Setup(task.facts, task.peer, task.scratch)
    checks: Checks = pkgutil.resolve_name(task.function)(setup)
    names = list(checks)[task.first :: task.step]
    print(Plan(checks=names).model_dump_json(), file=messages)
    for name in names:
        print(CHECK_BEGINS, end="", file=sys.stderr, flush=True)
        verdict, detail = _run_check(checks[name])
        fault = _cuda_fault()
        if fault:
            verdict, detail = Verdict.FAILED, f"{detail}\nIt left the GPU unusable for its process: {fault}"
        outcome = Outcome(verdict=verdict, detail=detail, facts=setup.facts, is_last=bool(fault))
        print(outcome.model_dump_json(), file=messages)
        if fault:
            break


if __name__ == "__main__":
    main()
