"""Writes a reply's events, and errors, in Anthropic's shapes."""

import json
from collections.abc import AsyncGenerator, Iterator

from batching.api.common.block_writer import BlockWriter, OutputBlock
from batching.api.errors import ErrorInfo
from batching.api.json_io import Json
from batching.errors import ContextOverflow
from batching.types.conversation import Event, Reasoning, Text, ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Anthropic has no word for `canceled`. This one tells a client that the reply is cut short.
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "canceled": "max_tokens"}
_DELTA_TYPE_AND_FIELD = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


def error_body(error: ErrorInfo) -> Json:
    message = error.message
    if isinstance(error.cause, ContextOverflow):  # Claude Code compacts on these words
        prompt_tokens = error.cause.prompt_tokens
        maximum = min(error.cause.context_tokens, prompt_tokens - 1)
        message = f"prompt is too long: {prompt_tokens} tokens > {maximum} maximum"
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


class AnthropicWriter(BlockWriter):
    """An AnthropicWriter writes a reply as one message of content blocks."""

    def __init__(self, model: str | None, events: AsyncGenerator[Event, None], stop_sequences: tuple[str, ...]) -> None:
        super().__init__(model, events)
        self._stop_sequences = stop_sequences

    def on_start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.full_body()}

    def on_block_start(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}

    def on_block_delta(self, block: OutputBlock, delta: str) -> Iterator[Json]:
        delta_type, field = _DELTA_TYPE_AND_FIELD[type(block.first_part)]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, field: delta}}

    def on_block_end(self, block: OutputBlock) -> Iterator[Json]:
        if block.is_broken_tool_call:
            return  # clients run a block once it is closed, and Anthropic's own would repair its JSON first
        if isinstance(block.first_part, Reasoning):
            delta = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def on_finish(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def on_error(self, error: ErrorInfo) -> Iterator[Json]:
        yield error_body(error)

    def full_body(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_content_block(block) for block in self.blocks],
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def _stop_fields(self) -> Json:
        if self.finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        if self.finish.reason == "stop" and self.finish.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finish.stop_string}
        return {"stop_reason": _STOP_REASONS[self.finish.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,  # clients add the three up
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
        }


def _content_block(block: OutputBlock) -> Json:
    part = block.first_part
    if isinstance(part, Reasoning):
        # Nothing checks a signature, but clients drop reasoning that has none from the history.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.deltas else ""}
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(block.text or "{}")}
    return {"type": "text", "text": block.text}
