"""Events in Anthropic's shapes."""

import json
from collections.abc import AsyncGenerator, Iterator

from batching.api.common.block_writer import Block, BlockAnswer
from batching.api.errors import Failure
from batching.api.responses import Json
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
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


def error_body(failure: Failure) -> Json:
    message = failure.message
    if isinstance(failure.cause, ContextOverflow):  # Claude Code compacts on these words
        tokens = failure.cause.prompt_tokens
        message = f"prompt is too long: {tokens} tokens > {min(failure.cause.context_tokens, tokens - 1)} maximum"
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageAnswer(BlockAnswer):
    def __init__(self, model: str | None, events: AsyncGenerator[Event, None], stops: tuple[str, ...]) -> None:
        super().__init__(model, events)
        self._stops = stops

    def begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, piece: str) -> Iterator[Json]:
        kind, field = _DELTAS[type(block.first)]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}

    def closed(self, block: Block) -> Iterator[Json]:
        if isinstance(block.first, Reasoning):
            delta = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def waiting(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def failed(self, failure: Failure) -> Iterator[Json]:
        yield error_body(failure)

    def whole(self) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        if self.finish and self.finish.reason == "stop" and self.finish.stop_string in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finish.stop_string}
        return {"stop_reason": self.finish and _STOP_REASONS[self.finish.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,  # clients add the three up
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if isinstance(block.first, Reasoning):
        # Nothing checks a signature, but clients drop a thought that has none from the history.
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.pieces else ""}
    if isinstance(block.first, ToolCall):
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.first.id, "name": block.first.name, "input": arguments}
    return {"type": "text", "text": block.text}
