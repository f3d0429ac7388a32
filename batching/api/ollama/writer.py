"""Writes a reply's events, and errors, in Ollama's shapes."""

import json
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from datetime import UTC, datetime

from batching.api.common.block_writer import BlockWriter, OutputBlock
from batching.api.errors import ErrorInfo
from batching.api.json_io import Json, to_json
from batching.types.conversation import Event, Reasoning, TokenLogprob, ToolCall


def error_body(error: ErrorInfo) -> Json:
    return {"error": error.message}


def timestamp(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat().replace("+00:00", "Z")


class OllamaWriter(BlockWriter):
    """An OllamaWriter writes a reply as lines of JSON, of which the last has the counts and durations."""

    media_type = "application/x-ndjson"

    def __init__(self, model: str | None, events: AsyncGenerator[Event, None]) -> None:
        super().__init__(model, events)
        self._sent_logprobs = 0

    @staticmethod
    @abstractmethod
    def content_fields(text: str, extras: Json) -> Json:
        """The fields in which a line holds its text, and any reasoning and tool calls."""

    @classmethod
    def line(cls, model: str | None, text: str = "", thinking: str = "", tool_calls: list[Json] | None = None) -> Json:
        extras: Json = {}
        if thinking:
            extras["thinking"] = thinking
        if tool_calls:
            extras["tool_calls"] = tool_calls
        return {"model": model, "created_at": timestamp(time.time()), **cls.content_fields(text, extras), "done": False}

    def encode(self, frame: Json) -> str:
        return to_json(frame) + "\n"

    def on_block_delta(self, block: OutputBlock, delta: str) -> Iterator[Json]:
        if isinstance(block.first_part, Reasoning):
            yield self.line(self.model, thinking=delta) | self._take_new_logprobs()
        elif not isinstance(block.first_part, ToolCall):
            yield self.line(self.model, delta) | self._take_new_logprobs()

    def on_block_end(self, block: OutputBlock) -> Iterator[Json]:
        if isinstance(block.first_part, ToolCall):  # Ollama's tool calls come whole
            yield self._line_of_blocks([block])

    def on_finish(self) -> Iterator[Json]:
        yield self.line(self.model) | self._final_fields()

    def on_keep_alive(self) -> Iterator[Json]:
        yield self.line(self.model)  # clients parse every line, even an empty one

    def on_error(self, error: ErrorInfo) -> Iterator[Json]:
        yield error_body(error)

    def full_body(self) -> Json:
        return self._line_of_blocks(self.blocks) | self._final_fields()

    def _line_of_blocks(self, blocks: Iterable[OutputBlock]) -> Json:
        text = ""
        thinking = ""
        tool_calls = []
        for block in blocks:
            part = block.first_part
            if isinstance(part, ToolCall):
                function = {"index": part.index, "name": part.name, "arguments": json.loads(block.text)}
                tool_calls.append({"id": part.id, "function": function})
            elif isinstance(part, Reasoning):
                thinking += block.text
            else:
                text += block.text
        return self.line(self.model, text, thinking, tool_calls)

    def _final_fields(self) -> Json:
        assert self.finish
        now_ns = time.perf_counter_ns()
        return {
            **self._take_new_logprobs(),
            "done": True,
            "done_reason": "stop" if self.finish.reason == "tool_calls" else self.finish.reason,
            "total_duration": now_ns - self.arrival_ns,
            "load_duration": 0,
            "prompt_eval_count": self.usage.prompt_tokens,
            "prompt_eval_cached_count": self.usage.cached_tokens,
            "prompt_eval_duration": self.first_event_ns - self.arrival_ns,
            "eval_count": self.usage.completion_tokens,
            "eval_duration": now_ns - self.first_event_ns,
        }

    def _take_new_logprobs(self) -> Json:
        entries = []
        for token in self.logprobs[self._sent_logprobs :]:
            alternatives = [_logprob_entry(candidate) for candidate in token.top]
            entries.append({**_logprob_entry(token.chosen), "top_logprobs": alternatives})
        self._sent_logprobs = len(self.logprobs)
        return {"logprobs": entries} if entries else {}


class OllamaChatWriter(OllamaWriter):
    """An OllamaChatWriter writes the lines of /api/chat, which hold a message."""

    @staticmethod
    def content_fields(text: str, extras: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **extras}}


class OllamaGenerateWriter(OllamaWriter):
    """An OllamaGenerateWriter writes the lines of /api/generate, which end with the tokens to continue from."""

    @staticmethod
    def content_fields(text: str, extras: Json) -> Json:
        return {"response": text, **extras}

    def _final_fields(self) -> Json:
        assert self.finish
        return super()._final_fields() | {"context": [*self.finish.prompt, *self.tokens]}


def _logprob_entry(candidate: TokenLogprob) -> Json:
    token = candidate.piece.decode(errors="replace")
    return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.piece)}
