"""What the engine shares with the core of every loaded model."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from batching.engine.commands import Waiter
from batching.engine.device_thread import DeviceThread
from batching.scheduling.kv_cache.prompt_store import PromptStore


@dataclass(slots=True)
class EngineStats:
    """An EngineStats counts what all models have done since the server's start."""

    steps: int = 0  # that have finished
    generated_tokens: int = 0
    preemptions: int = 0
    swaps: int = 0  # times that a model was evicted to make room for another
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0


@dataclass(slots=True)
class EngineContext:
    """An EngineContext holds what outlives any one model: the device thread, the prompt store and the counters."""

    device: DeviceThread
    prompt_store: PromptStore
    on_idle: Callable[[], None]  # called when a core has run out of work, or has failed
    requeue: Callable[[Waiter], None]  # puts a request back into the swap queue
    owns_process: bool  # and so its garbage collector and its terminal
    speculation: str  # as --speculation
    clock: Callable[[], float] = time.monotonic
    stats: EngineStats = field(default_factory=EngineStats)
