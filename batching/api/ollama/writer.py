"""Events in Ollama's shapes."""

import json
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from datetime import UTC, datetime

from batching.api.common.block_writer import Block, BlockAnswer
from batching.api.errors import Failure
from batching.api.responses import Json, to_json
from batching.types.conversation import Candidate, Event, Reasoning, ToolCall


def error_body(failure: Failure) -> Json:
    return {"error": failure.message}


def timestamp(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat().replace("+00:00", "Z")


class OllamaAnswer(BlockAnswer):
    media_type = "application/x-ndjson"

    def __init__(self, model: str | None, events: AsyncGenerator[Event, None]) -> None:
        super().__init__(model, events)
        self._sent_logprobs = 0

    @staticmethod
    @abstractmethod
    def saying(text: str = "", **others: object) -> Json:
        """Where a line holds its text."""

    @classmethod
    def line(cls, model: str | None, text: str = "", **others: object) -> Json:
        said = cls.saying(text, **{name: value for name, value in others.items() if value})
        return {"model": model, "created_at": timestamp(time.time()), **said, "done": False}

    def encode(self, frame: Json) -> str:
        return to_json(frame) + "\n"

    def grown(self, block: Block, piece: str) -> Iterator[Json]:
        if isinstance(block.first, Reasoning):
            yield self.line(self.model, thinking=piece) | self._new_logprobs()
        elif not isinstance(block.first, ToolCall):
            yield self.line(self.model, piece) | self._new_logprobs()

    def closed(self, block: Block) -> Iterator[Json]:
        if isinstance(block.first, ToolCall):  # Ollama's calls come whole
            yield self._holding([block])

    def ended(self) -> Iterator[Json]:
        yield self.line(self.model) | self._summary()

    def waiting(self) -> Iterator[Json]:
        yield self.line(self.model)  # clients parse every line, even an empty one

    def failed(self, failure: Failure) -> Iterator[Json]:
        yield error_body(failure)

    def whole(self) -> Json:
        return self._holding(self.blocks) | self._summary()

    def _holding(self, blocks: Iterable[Block]) -> Json:
        text, thinking, calls = "", "", []
        for block in blocks:
            if isinstance(call := block.first, ToolCall):
                function = {"index": call.index, "name": call.name, "arguments": json.loads(block.text)}
                calls.append({"id": call.id, "function": function})
            elif isinstance(block.first, Reasoning):
                thinking += block.text
            else:
                text += block.text
        return self.line(self.model, text, thinking=thinking, tool_calls=calls)

    def _summary(self) -> Json:
        assert self.finish
        now_ns = time.perf_counter_ns()
        return {
            **self._new_logprobs(),
            "done": True,
            "done_reason": "stop" if self.finish.reason == "tool_calls" else self.finish.reason,
            "total_duration": now_ns - self.asked_ns,
            "load_duration": 0,
            "prompt_eval_count": self.usage.prompt_tokens,
            "prompt_eval_duration": self.begun_ns - self.asked_ns,
            "eval_count": self.usage.completion_tokens,
            "eval_duration": now_ns - self.begun_ns,
        }

    def _new_logprobs(self) -> Json:
        new, self._sent_logprobs = self.logprobs[self._sent_logprobs :], len(self.logprobs)
        entries = [{**_entry(token.chosen), "top_logprobs": list(map(_entry, token.top))} for token in new]
        return {"logprobs": entries} if entries else {}


class ChatAnswer(OllamaAnswer):
    @staticmethod
    def saying(text: str = "", **others: object) -> Json:
        return {"message": {"role": "assistant", "content": text, **others}}


class GenerateAnswer(OllamaAnswer):
    @staticmethod
    def saying(text: str = "", **others: object) -> Json:
        return {"response": text, **others}

    def _summary(self) -> Json:
        assert self.finish
        return super()._summary() | {"context": [*self.finish.prompt, *self.tokens]}


def _entry(candidate: Candidate) -> Json:
    token = candidate.piece.decode(errors="replace")
    return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.piece)}
