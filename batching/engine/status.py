"""What the engine reports about itself."""

from dataclasses import dataclass
from typing import Literal

State = Literal["loaded", "loading", "asleep", "unloaded"]


@dataclass(frozen=True, slots=True)
class ModelStatus:
    """Names that share one load report the same state and memory, but each counts its own requests."""

    name: str
    state: State
    context_tokens: int
    running: int
    waiting: int
    stage: str = ""  # of a load
    progress: float = 0.0  # of the whole load, 0 to 1
    weight_bytes: int = 0  # on the device, or asleep on the host
    cache_bytes: int = 0
    cache_in_use: float = 0.0  # the share of pages that running requests hold


@dataclass(frozen=True, slots=True)
class DeviceStatus:
    label: str  # gpu0, gpu1 or cpu
    name: str
    total_bytes: int
    weight_bytes: int
    cache_bytes: int
    workspace_bytes: int


@dataclass(frozen=True, slots=True)
class Status:
    models: tuple[ModelStatus, ...]  # loaded ones first
    devices: tuple[DeviceStatus, ...]
    stuck: bool  # a step has taken far longer than any should
    asleep_bytes: int  # weights in host memory
    prompt_cache_bytes: int  # in host memory
    # Since the start:
    generated_tokens: int
    swaps: int  # times that a model left the device to make room
    preemptions: int
