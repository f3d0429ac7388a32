"""Writes a reply's events in the shapes of /v1/responses."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from itertools import count
from typing import NamedTuple

from batching.api.common.block_writer import BlockWriter, OutputBlock
from batching.api.common.tools import custom_tool_input
from batching.api.errors import ErrorInfo
from batching.api.json_io import Json
from batching.api.openai_responses.ids import item_id, response_id
from batching.api.openai_responses.requests import ResponsesRequest
from batching.api.openai_responses.tools import ResponsesTool
from batching.types.conversation import Event, Reasoning, Text, ToolCall

_STATUSES = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "canceled": "cancelled"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # by status; OpenAI's types allow only a few


class _ItemKind(NamedTuple):
    """An _ItemKind holds the names that one type of output item goes by."""

    type: str
    id_prefix: str
    event_name: str  # of the events that carry its text
    text_field: str


_MESSAGE = _ItemKind("message", "msg", "output_text", "text")
_REASONING = _ItemKind("reasoning", "rs", "reasoning_text", "text")
_FUNCTION_CALL = _ItemKind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_TOOL_CALL = _ItemKind("custom_tool_call", "ctc", "custom_tool_call_input", "input")


class ResponsesWriter(BlockWriter):
    """A ResponsesWriter writes a reply as a response with an output item for each block."""

    def __init__(
        self,
        model: str | None,
        events: AsyncGenerator[Event, None],
        request: ResponsesRequest,
        tools_by_name: Mapping[str, ResponsesTool],
        save: Callable[[Json], bool] | None,
    ) -> None:
        """`save` gets the finished response before the client does, and returns whether it was stored."""
        super().__init__(model, events)
        self._echoed_fields = request.echo()
        self._tools_by_name = tools_by_name
        self._save = save
        self._created_at = int(time.time())
        self._sequence_numbers = count()
        self._has_sent_created = False

    def encode(self, frame: Json) -> str:
        number = next(self._sequence_numbers)
        return super().encode({**frame, "type": f"response.{frame['type']}", "sequence_number": number})

    def on_start(self) -> Iterator[Json]:
        response = self._empty_response("in_progress")
        if not self._has_sent_created:
            self._has_sent_created = True
            yield {"type": "created", "response": response}
        yield {"type": "in_progress", "response": response}

    def on_keep_alive(self) -> Iterator[Json]:
        return self.on_start()  # Codex gives up on a stream that has only comments

    def on_block_start(self, block: OutputBlock) -> Iterator[Json]:
        yield {"type": "output_item.added", "output_index": block.index, "item": self._item(block)}
        if not isinstance(block.first_part, ToolCall):
            yield {"type": "content_part.added", **self._location(block), "part": _content_part(block)}

    def on_block_delta(self, block: OutputBlock, delta: str) -> Iterator[Json]:
        if self._kind_of(block) is not _CUSTOM_TOOL_CALL:  # whose text is known only once its JSON is whole
            yield self._text_frame(block, "delta", {"delta": delta})

    def on_block_end(self, block: OutputBlock) -> Iterator[Json]:
        kind = self._kind_of(block)
        item = self._item(block)
        text = block.text
        if kind is _CUSTOM_TOOL_CALL:
            text = item["input"]
            yield self._text_frame(block, "delta", {"delta": text})
        if not block.is_broken_tool_call:  # some clients run a tool call on this event
            yield self._text_frame(block, "done", {kind.text_field: text})
        if not isinstance(block.first_part, ToolCall):
            yield {"type": "content_part.done", **self._location(block), "part": _content_part(block)}
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def on_finish(self) -> Iterator[Json]:
        response = self.full_body()
        yield {"type": "completed" if response["status"] == "completed" else "incomplete", "response": response}

    def on_error(self, error: ErrorInfo) -> Iterator[Json]:
        response = self._empty_response("failed")
        response["error"] = {"code": _error_code(error), "message": error.message}
        yield {"type": "failed", "response": response}

    def full_body(self) -> Json:
        body = self._finished_response()
        if self._save:
            body["store"] = self._save(body)
        return body

    def _finished_response(self) -> Json:
        assert self.finish
        usage = self.usage
        status = _STATUSES[self.finish.reason]
        return self._empty_response(status) | {
            "completed_at": int(time.time()) if status == "completed" else None,
            "output": [self._item(block) for block in self.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if self.finish.reason == "length" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _empty_response(self, status: str) -> Json:
        return {
            "id": response_id(self.id),
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "model": self.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._echoed_fields,
            "store": self._save is not None,
        }

    def _kind_of(self, block: OutputBlock) -> _ItemKind:
        part = block.first_part
        if isinstance(part, ToolCall):
            tool = self._tools_by_name.get(part.name)
            return _CUSTOM_TOOL_CALL if tool and tool.type == "custom" else _FUNCTION_CALL
        return _REASONING if isinstance(part, Reasoning) else _MESSAGE

    def _item(self, block: OutputBlock) -> Json:
        kind = self._kind_of(block)
        item: Json = {"type": kind.type, "id": self._item_id(block), "status": self._item_status(block)}
        part = block.first_part
        if not isinstance(part, ToolCall):
            if kind is _MESSAGE:
                item["role"] = "assistant"
            else:
                item["summary"] = []
            item["content"] = [_content_part(block)] if block.deltas else []
            return item
        tool = self._tools_by_name.get(part.name)
        item["call_id"] = part.id
        item["name"] = tool.name if tool else part.name
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        item[kind.text_field] = block.text if kind is _FUNCTION_CALL else custom_tool_input(block.text)
        return item

    def _item_id(self, block: OutputBlock) -> str:
        return item_id(self._kind_of(block).id_prefix, self.id, block.index)

    def _item_status(self, block: OutputBlock) -> str:
        if not block.deltas:
            return "in_progress"
        return "incomplete" if self._is_cut_short(block) else "completed"

    def _is_cut_short(self, block: OutputBlock) -> bool:
        if isinstance(block.first_part, ToolCall):
            return block.is_broken_tool_call
        if self.finish is None or block is not self.blocks[-1]:
            return False
        return _STATUSES[self.finish.reason] != "completed"

    def _location(self, block: OutputBlock) -> Json:
        """The fields by which an event says which item, and which part of it, it is about."""
        location = {"item_id": self._item_id(block), "output_index": block.index}
        if not isinstance(block.first_part, ToolCall):
            location["content_index"] = 0
        return location

    def _text_frame(self, block: OutputBlock, stage: str, fields: Json) -> Json:
        frame = {"type": f"{self._kind_of(block).event_name}.{stage}", **self._location(block), **fields}
        if isinstance(block.first_part, Text):
            frame["logprobs"] = []
        return frame


def _content_part(block: OutputBlock) -> Json:
    if isinstance(block.first_part, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _error_code(error: ErrorInfo) -> str:
    if error.code == "context_length_exceeded":  # OpenAI's types lack it, but Codex compacts on it
        return error.code
    return _ERROR_CODES.get(error.status, "server_error")
