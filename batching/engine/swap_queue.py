"""The requests that wait for their model to be brought in, grouped by model."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from batching.engine.model_manager import LoadedModel
from batching.engine.output_collector import OutputCollector
from batching.errors import BatchingError, SwapTimeout
from batching.types.model import ModelInfo, ModelKey

_BACKGROUND_PATIENCE = 6  # times --swap-wait


@dataclass(slots=True)
class Wanted:
    model: ModelInfo
    since: float
    channels: dict[OutputCollector, asyncio.TimerHandle | None] = field(
        default_factory=dict
    )  # oldest first, with deadlines
    loaded_model: LoadedModel | None = None  # as considered since the last move
    outlives_requests: bool = False  # one was told to come back, and must then find the swap under way

    @property
    def is_background(self) -> bool:
        return bool(self.channels) and all(channel.request.priority for channel in self.channels)

    def patience_s(self, swap_wait_s: float) -> float:
        return swap_wait_s * (_BACKGROUND_PATIENCE if self.is_background else 1)


class SwapQueue:
    def __init__(self, timeout_s: float | None, on_change: Callable[[], None]) -> None:
        self.wanted: dict[ModelKey, Wanted] = {}  # oldest first
        self._timeout_s, self._on_change = timeout_s, on_change

    @property
    def channels(self) -> list[OutputCollector]:
        return [channel for wanted in self.wanted.values() for channel in wanted.channels]

    @property
    def waiters(self) -> list[OutputCollector]:
        return self.channels

    def add(self, channel: OutputCollector, now: float) -> None:
        model, timer = channel.request.model, None
        if self._timeout_s and channel.request.max_tokens != 0 and not channel.interrupted:
            timer = asyncio.get_running_loop().call_later(self._timeout_s, self._time_out, channel)
        self.wanted.setdefault(model.weights, Wanted(model, now)).channels[channel] = timer
        self._on_change()

    def remove(self, channel: OutputCollector) -> None:
        wanted = self.wanted.get(weights := channel.request.model.weights)
        if wanted and channel in wanted.channels:
            if timer := wanted.channels.pop(channel):
                timer.cancel()
            if not (wanted.channels or wanted.outlives_requests):
                del self.wanted[weights]
                self._on_change()

    def take(self, weights: ModelKey) -> list[OutputCollector]:
        channels = wanted.channels if (wanted := self.wanted.pop(weights, None)) else {}
        for timer in filter(None, channels.values()):
            timer.cancel()
        return list(channels)

    def fail(self, weights: ModelKey, error: BatchingError) -> None:
        """The error names the first request's model. Others may want these weights under names of their own."""
        wanted = self.wanted.get(weights)
        for channel in self.take(weights):
            assert wanted
            channel.fail(_renamed(error, wanted.model.name, channel.request.model.name))

    def _time_out(self, channel: OutputCollector) -> None:
        model = channel.request.model
        self.wanted[model.weights].outlives_requests = True
        self.remove(channel)
        waited = f"{self._timeout_s:g} s (--swap-timeout)"
        channel.fail(SwapTimeout(f"{model.name} was not ready within {waited}. It is on its way: try again."))


def _renamed(error: BatchingError, name: str, own_name: str) -> BatchingError:
    """A model's name may be private to another tenant."""
    if name == own_name:
        return error
    return type(error)(re.sub(rf"(?<!\S){re.escape(name)}\b", lambda _: own_name, str(error)))
