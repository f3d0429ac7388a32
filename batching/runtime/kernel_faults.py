"""Names the kernel that takes down the CUDA context or the process, so that later starts can do without it.

A fault spoils the context for good, so the fallback has to wait for the next process. The GPU's cache folder has a file
for each state of a kernel:

- `NAME.ID.running` while a process tries it. If that process crashes, Python writes its traceback there.
- `NAME.suspect` once a process was killed during it. That may have been a hang, or only a user's Ctrl-C.
- `NAME.fault`, with the reason, after a fault, a crash, or a second kill.
"""

import faulthandler
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from batching.errors import DeviceError
from batching.ops.kernels import REFERENCE_KERNELS, Kernels
from batching.runtime.device import Device

log = logging.getLogger(__name__)


class KernelFault(DeviceError):
    """A KernelFault says that a kernel has made the GPU unusable for this process."""

    def __init__(self, kernel: str, message: str) -> None:
        super().__init__(message)
        self.kernel = kernel


def matmul_name(family: str) -> str:
    """A family of quantized matmuls counts as one kernel."""
    return f"{family}_matmul"


class KernelFaults:
    """KernelFaults are the record of one GPU's faults, until the driver, Triton or this server's version changes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._folder = device.cache_folder / "faults" if device.cache_folder else None
        self._reasons: dict[str, str] = {}
        self._guarded: set[str] = set()
        if self._folder:
            try:
                self._read(self._folder)
            except OSError as error:
                log.warning("A kernel that faults cannot be remembered for the next start: %s", error)
                self._folder = None

    def __contains__(self, kernel: str) -> bool:
        return kernel in self._reasons

    def reason(self, kernel: str) -> str:
        return f"It faulted on this GPU: {self._reasons[kernel].rstrip('.')}."

    def remedy(self, kernel: str) -> str:
        by_hand = f", or delete {self._folder / kernel}.fault" if self._folder else ""
        return f"To try it again, update the driver or this server{by_hand}."

    def replace_faulted(self, kernels: Kernels) -> Kernels:
        """With the reference in place of each kernel that has faulted."""
        references = {
            name: getattr(REFERENCE_KERNELS, name) for name in self._reasons if hasattr(REFERENCE_KERNELS, name)
        }
        return replace(kernels, **references)

    @contextmanager
    def guard(self, kernel: str) -> Iterator[None]:
        """Run nothing but this kernel within. Raises KernelFault if the device does not answer afterwards."""
        self._device.synchronize()  # an earlier fault is not this kernel's
        self._guarded.add(kernel)
        with self._running(kernel):
            try:
                yield
            finally:
                self._check_device(kernel)

    def clear_suspects(self) -> None:
        """The warm-up has ended, so none of the guarded kernels hangs."""
        if not self._folder:
            return
        for kernel in self._guarded:
            with suppress(OSError):
                (self._folder / f"{kernel}.suspect").unlink()

    def _check_device(self, kernel: str) -> None:
        try:
            self._device.synchronize()
        except RuntimeError as error:
            reason = self._reasons[kernel] = str(error).partition("\n")[0]
            outlook = "The next start runs without it." if self._record_fault(kernel) else "Start with --kernels torch."
            message = f"The {kernel} kernel faulted ({reason}). {outlook}"
            log.error("%s", message)
            raise KernelFault(kernel, message) from error

    def _record_fault(self, kernel: str) -> bool:
        if self._folder:
            with suppress(OSError):
                (self._folder / f"{kernel}.fault").write_text(self._reasons[kernel])
                return True
        return False

    @contextmanager
    def _running(self, kernel: str) -> Iterator[None]:
        with ExitStack() as stack:
            if self._folder:
                with suppress(OSError):  # a full disk must not fail the load
                    stack.enter_context(_running_marker(self._folder / f"{kernel}.{uuid4().hex}.running"))
            yield

    def _read(self, folder: Path) -> None:
        with suppress(OSError):  # a folder that can only be read still counts
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):  # tensor-parallel workers start together
                _resolve_stale_markers(folder)
        for file in folder.iterdir():
            if file.suffix == ".fault":
                self._reasons[file.stem] = file.read_text(errors="replace").strip() or "no reason was kept"


@contextmanager
def _running_marker(marker: Path) -> Iterator[None]:
    """The lock tells other processes that this one is alive, across containers too."""
    lock = marker.with_suffix(".lock")
    was_enabled = faulthandler.is_enabled()
    try:
        with FileLock(lock), marker.open("w") as file:
            faulthandler.enable(file)
            try:
                yield
            finally:
                faulthandler.disable()
                if was_enabled and sys.__stderr__:
                    faulthandler.enable(sys.__stderr__)
                marker.unlink(missing_ok=True)
    finally:
        lock.unlink(missing_ok=True)


def _resolve_stale_markers(folder: Path) -> None:
    """Turn the markers of processes that have ended into suspects and faults."""
    tracebacks: dict[str, str] = {}  # by kernel, so that workers that were killed together count once
    for marker in folder.glob("*.running"):
        kernel = marker.name.partition(".")[0]
        lock = marker.with_suffix(".lock")
        with suppress(Timeout, FileNotFoundError):  # its process is running, or has just finished with it
            with FileLock(lock, timeout=0):
                tracebacks[kernel] = marker.read_text(errors="replace") or tracebacks.get(kernel, "")
            marker.unlink()
            lock.unlink(missing_ok=True)
    for kernel, traceback in tracebacks.items():
        suspect = folder / f"{kernel}.suspect"
        fault = folder / f"{kernel}.fault"
        if traceback:
            log.error("An earlier start crashed in the %s kernel.\n%s", kernel, traceback)
            fault.write_text(f"the process crashed in it ({traceback.splitlines()[0]})")
        elif suspect.exists():
            fault.write_text("two starts were killed while it ran")
            suspect.unlink()
        else:
            log.warning("An earlier start was killed while the %s kernel ran. It gets one more try.", kernel)
            suspect.touch()
