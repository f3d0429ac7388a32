"""Writes a reply as a list of content blocks, as the Anthropic, Responses and Ollama dialects do."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Response

from batching.api.errors import ErrorInfo, describe_error
from batching.api.json_io import Json, parse_json_object, to_json
from batching.api.streaming import SSE, DeferredJSONResponse, EventStreamResponse
from batching.types.conversation import Event, Finish, Part, Reasoning, ScoredToken, ToolCall, Usage


@dataclass(slots=True)
class OutputBlock:
    """An OutputBlock is a run of a reply's parts of one kind: reasoning, text, or one tool call."""

    index: int
    first_part: Part  # which gives the block its kind
    deltas: list[str] = field(default_factory=list)  # of its text, or of its tool call's arguments
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def is_broken_tool_call(self) -> bool:
        """Of a block that has ended: whether the model broke off its arguments after some had been streamed."""
        return isinstance(self.first_part, ToolCall) and parse_json_object(self.text) is None

    def is_continued_by(self, part: Part) -> bool:
        if isinstance(part, ToolCall):
            return isinstance(self.first_part, ToolCall) and part.index == self.first_part.index
        return type(part) is type(self.first_part)


class BlockWriter(ABC):
    """A BlockWriter gathers a reply's events into blocks, and asks its dialect for the frames of each step.

    The `on_...` methods are generators, so a response that is not streamed builds no frames.
    """

    media_type = SSE

    def __init__(self, model: str | None, events: AsyncGenerator[Event, None]) -> None:
        self.id = uuid.uuid4().hex
        self.model = model
        self._events = events
        self.blocks: list[OutputBlock] = []
        self.tokens: list[int] = []
        self.logprobs: list[ScoredToken] = []
        self.usage = Usage(0, 0, 0)
        self.reasoning_tokens = 0
        self.arrival_ns = time.perf_counter_ns()
        self.first_event_ns = 0
        self.finish: Finish | None = None

    def response(self, stream: bool) -> Response:
        if stream:
            return EventStreamResponse(self._stream(), self._error_frame, self._keep_alive_frame, self.media_type)
        return DeferredJSONResponse(self._collect)

    async def _collect(self) -> Json:
        async with aclosing(self._events):
            async for event in self._events:
                for _unbuilt_frames in self._apply(event):
                    pass
        return self.full_body()

    async def _stream(self) -> AsyncGenerator[str, None]:
        async with aclosing(self._events):
            async for event in self._events:
                if encoded := "".join(map(self._encode_all, self._apply(event))):
                    yield encoded

    def _apply(self, event: Event) -> Iterator[Iterable[Json]]:
        """Adds the event to the blocks, and yields each step's frames. These must be read before the next step."""
        self.usage = event.usage
        if not self.first_event_ns:
            self.first_event_ns = time.perf_counter_ns()
            yield self.on_start()
        if isinstance(event, Finish):
            self.finish = event
            if self.blocks:
                yield self.on_block_end(self.blocks[-1])
            yield self.on_finish()
            return
        self.tokens += event.tokens
        self.logprobs += event.logprobs
        for part in event.parts:
            block = self.blocks[-1] if self.blocks else None
            if block is None or not block.is_continued_by(part):
                if block:
                    yield self.on_block_end(block)
                block = OutputBlock(len(self.blocks), part)
                self.blocks.append(block)
                yield self.on_block_start(block)
            if isinstance(part, Reasoning):  # reasoning comes first; its last event may hold other tokens too
                self.reasoning_tokens = len(self.tokens)
            delta = part.arguments if isinstance(part, ToolCall) else part.text
            if delta:
                block.deltas.append(delta)
                yield self.on_block_delta(block, delta)

    def _error_frame(self, error: Exception) -> str:
        return self._encode_all(self.on_error(describe_error(error)))

    def _keep_alive_frame(self) -> str:
        return self._encode_all(self.on_keep_alive())

    def _encode_all(self, frames: Iterable[Json]) -> str:
        return "".join(map(self.encode, frames))

    def encode(self, frame: Json) -> str:
        return f"event: {frame['type']}\ndata: {to_json(frame)}\n\n"

    def on_start(self) -> Iterable[Json]:
        return ()

    def on_block_start(self, block: OutputBlock) -> Iterable[Json]:
        return ()

    @abstractmethod
    def on_block_delta(self, block: OutputBlock, delta: str) -> Iterable[Json]: ...

    @abstractmethod
    def on_block_end(self, block: OutputBlock) -> Iterable[Json]: ...

    @abstractmethod
    def on_finish(self) -> Iterable[Json]: ...

    @abstractmethod
    def on_keep_alive(self) -> Iterable[Json]: ...

    @abstractmethod
    def on_error(self, error: ErrorInfo) -> Iterable[Json]: ...

    @abstractmethod
    def full_body(self) -> Json:
        """The reply so far, as the body of a response that is not streamed."""
