"""What passes between the report's supervisor and a worker process, as lines of JSON."""

from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel

# A worker writes this into its own output before each check. The supervisor may be behind, and cannot tell the place.
CHECK_BEGINS = "--- a check begins ---\n"


class Verdict(StrEnum):
    """A verdict says how one check ended."""

    OK = "ok"
    FAILED = "FAILED"
    NOT_RUN = "not run"


class Facts(BaseModel):
    """Facts are what the first part finds out for the later ones."""

    device: str | None = None  # as --device takes it
    free_bytes: int = 0
    bytes_per_s: float = 0  # read and written by a copy on the device


class WorkerTask(BaseModel):
    """A WorkerTask tells a worker which checks to run: every `step`-th of its part's, from `first` on."""

    function: str  # the part's
    first: int
    step: int
    facts: Facts
    peer: str | None
    scratch: Path  # a folder that all parts share, and that is deleted at the end


class Plan(BaseModel):
    """A Plan is a worker's first message, which names the checks that it will run."""

    checks: list[str]


class Outcome(BaseModel):
    """A worker sends an Outcome for each check in its plan, in order."""

    verdict: Verdict
    detail: str
    facts: Facts
    is_last: bool = False  # the device is unusable in that process, so the next check needs a new one
