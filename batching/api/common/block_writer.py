"""An answer that is a row of blocks, each a thought, a text or a tool call."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Response

from batching.api.errors import Failure, classify
from batching.api.responses import SSE, DeferredJSON, EventStream, Json, to_json
from batching.types.conversation import Event, Finish, Part, Reasoning, ScoredToken, ToolCall, Usage


@dataclass(slots=True)
class Block:
    index: int
    first: Part
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def takes(self, part: Part) -> bool:
        if isinstance(part, ToolCall):
            return isinstance(self.first, ToolCall) and part.index == self.first.index
        return type(part) is type(self.first)


class BlockAnswer(ABC):
    """A dialect says which frames each step makes. It says so lazily, so an unstreamed answer makes none."""

    media_type = SSE

    def __init__(self, model: str | None, events: AsyncGenerator[Event, None]) -> None:
        self.id, self.model, self._events = uuid.uuid4().hex, model, events
        self.blocks: list[Block] = []
        self.tokens: list[int] = []
        self.logprobs: list[ScoredToken] = []
        self.usage, self.reasoning_tokens = Usage(0, 0, 0), 0
        self.asked_ns, self.begun_ns = time.perf_counter_ns(), 0
        self.finish: Finish | None = None

    def response(self, stream: bool) -> Response:
        if not stream:
            return DeferredJSON(self._collect)
        return EventStream(
            self._stream(),
            lambda error: self._written(self.failed(classify(error))),
            lambda: self._written(self.waiting()),
            self.media_type,
        )

    async def _collect(self) -> Json:
        async with aclosing(self._events):
            async for event in self._events:
                list(self._steps(event))
        return self.whole()

    async def _stream(self) -> AsyncGenerator[str, None]:
        async with aclosing(self._events):
            async for event in self._events:
                if frames := "".join(map(self._written, self._steps(event))):
                    yield frames

    def _steps(self, event: Event) -> Iterator[Iterable[Json]]:
        self.usage = event.usage
        if not self.begun_ns:
            self.begun_ns = time.perf_counter_ns()
            yield self.begun()
        if isinstance(event, Finish):
            self.finish = event
            yield from map(self.closed, self.blocks[-1:])
            yield self.ended()
            return
        self.tokens += event.tokens
        self.logprobs += event.logprobs
        for part in event.parts:
            if not (self.blocks and self.blocks[-1].takes(part)):
                yield from map(self.closed, self.blocks[-1:])
                self.blocks.append(Block(len(self.blocks), part))
                yield self.opened(self.blocks[-1])
            if isinstance(part, Reasoning):  # a thought comes first; its last delta may hold more
                self.reasoning_tokens = len(self.tokens)
            if piece := part.arguments if isinstance(part, ToolCall) else part.text:
                self.blocks[-1].pieces.append(piece)
                yield self.grown(self.blocks[-1], piece)

    def _written(self, frames: Iterable[Json]) -> str:
        return "".join(map(self.encode, frames))

    def encode(self, frame: Json) -> str:
        return f"event: {frame['type']}\ndata: {to_json(frame)}\n\n"

    def begun(self) -> Iterable[Json]:
        return ()

    def opened(self, block: Block) -> Iterable[Json]:
        return ()

    @abstractmethod
    def grown(self, block: Block, piece: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self) -> Iterable[Json]: ...

    @abstractmethod
    def waiting(self) -> Iterable[Json]:
        """A keep-alive."""

    @abstractmethod
    def failed(self, failure: Failure) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...
