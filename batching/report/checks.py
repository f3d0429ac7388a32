"""What a part of the report is written with: its setup, and the exceptions that end a check."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from batching.report.messages import Facts

if TYPE_CHECKING:
    from batching.runtime.device import Device

# By name. Each returns what it found, and raises if that is wrong. Listing them must run nothing on the device.
Checks = dict[str, Callable[[], str]]


class CheckFailed(Exception):
    """A check found a wrong result, which its message describes."""


class CheckSkipped(Exception):
    """A check cannot run on this machine, for the reason in its message."""


@dataclass
class Setup:
    """A Setup is all that a part is told."""

    facts: Facts
    peer: str | None  # the URL of another server, to compare speeds with
    scratch: Path  # a temporary folder that all parts share

    @property
    def is_rehearsal(self) -> bool:
        """Whether this is a dry run of the report on the CPU, with small shapes."""
        return self.facts.device == "cpu"

    @cached_property
    def device(self) -> "Device":
        from batching.runtime.device import open_device  # late, as a part that only drives a server needs no torch

        device = open_device(self.facts.device)
        # Launch shapes that were timed beside other parts must not be kept, and no earlier fault may skip a kernel.
        device.cache_folder = None
        device.enter_thread()
        return device


def require_below(error: float, tolerance: float, what: str) -> str:
    if not error < tolerance:  # true of NaN too
        raise CheckFailed(f"{what} by {error:.2%}, where {tolerance:.1%} is allowed")
    return f"relative error {error:.1e}"
