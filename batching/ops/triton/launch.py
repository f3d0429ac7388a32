"""Every Triton launch passes through here, so that a dry run can list the kernels to compile ahead of use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Launch:
    """A Launch is one call of a Triton kernel, which can be run or only compiled."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def variant(self) -> object:
        """Equal for launches that share one compiled kernel."""
        types = tuple(arg.dtype if isinstance(arg, Tensor) else type(arg) for arg in self.args)
        return self.kernel, types, tuple(self.constants.items())

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=self.grid, **self.constants)

    def run(self) -> None:
        self.kernel[self.grid](*self.args, **self.constants)


_handler: ContextVar[Callable[[Launch], object]] = ContextVar("launch_handler", default=Launch.run)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    constants = {"enable_fp_fusion": True} | constants  # Triton 3.10 turns it off by default
    handler = _handler.get()
    handler(Launch(kernel, grid, args, constants))


@contextmanager
def intercept_launches(handler: Callable[[Launch], object]) -> Iterator[None]:
    """Hands this thread's launches to `handler` instead of running them."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
