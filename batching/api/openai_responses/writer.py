"""Events in the shapes of /v1/responses."""

import time
from collections.abc import AsyncGenerator, Iterator
from itertools import count

from batching.api.common.block_writer import Block, BlockAnswer
from batching.api.common.message_parts import json_object
from batching.api.errors import Failure
from batching.api.openai_responses.requests import ResponsesBody
from batching.api.responses import Json
from batching.types.conversation import Event, Reasoning, Text, ToolCall

_STATUSES = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", "canceled": "cancelled"}
# For each type of item: its id's prefix, the name of its events, and the field that holds its text.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseAnswer(BlockAnswer):
    def __init__(self, model: str | None, events: AsyncGenerator[Event, None], body: ResponsesBody) -> None:
        super().__init__(model, events)
        self._body, self._created_at = body, int(time.time())
        self._numbers, self._announced = count(), False

    def encode(self, frame: Json) -> str:
        return super().encode({**frame, "type": f"response.{frame['type']}", "sequence_number": next(self._numbers)})

    def begun(self) -> Iterator[Json]:
        response = self._response("in_progress")
        if not self._announced:
            self._announced = True
            yield {"type": "created", "response": response}
        yield {"type": "in_progress", "response": response}

    def waiting(self) -> Iterator[Json]:
        return self.begun()  # Codex gives up on a stream that has only comments

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "output_item.added", "output_index": block.index, "item": self._item(block)}
        if not isinstance(block.first, ToolCall):
            yield {"type": "content_part.added", **self._place(block), "part": _part(block)}

    def grown(self, block: Block, piece: str) -> Iterator[Json]:
        if self._kind(block) != "custom_tool_call":  # whose text is known only once its JSON is whole
            yield self._text_frame(block, "delta", delta=piece)

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        field = _KINDS[item["type"]][2]
        if field == "input":
            yield self._text_frame(block, "delta", delta=item[field])
        yield self._text_frame(block, "done", **{field: item.get(field, block.text)})
        if not isinstance(block.first, ToolCall):
            yield {"type": "content_part.done", **self._place(block), "part": _part(block)}
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def ended(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": "completed" if response["status"] == "completed" else "incomplete", "response": response}

    def failed(self, failure: Failure) -> Iterator[Json]:
        error = {"code": failure.code or "server_error", "message": failure.message}
        yield {"type": "failed", "response": self._response("failed") | {"error": error}}

    def whole(self) -> Json:
        assert self.finish
        usage = self.usage
        return self._response(_STATUSES[self.finish.reason]) | {
            "output": list(map(self._item, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if self.finish.reason == "length" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        body, choice = self._body, self._body.tool_choice
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "model": self.model,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}),
            "tools": [offer.model_dump(exclude_unset=True) for offer in body.tools],
            "tool_choice": choice.mode if choice.type == "mode" else choice.model_dump(exclude_unset=True),
            "store": False,
        }

    def _kind(self, block: Block) -> str:
        if not isinstance(block.first, ToolCall):
            return "reasoning" if isinstance(block.first, Reasoning) else "message"
        offer = self._body.offers.get(block.first.name)
        return "custom_tool_call" if offer and offer.type == "custom" else "function_call"

    def _item(self, block: Block) -> Json:
        kind = self._kind(block)
        status = "in_progress" if not block.pieces else "incomplete" if self._is_cut(block) else "completed"
        item = {"type": kind, "id": f"{_KINDS[kind][0]}_{block.id}", "status": status}
        if not isinstance(block.first, ToolCall):
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            return {**item, **own, "content": [_part(block)] if block.pieces else []}
        offer = self._body.offers.get(block.first.name)
        item |= {"call_id": block.first.id, "name": offer.name if offer else block.first.name}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if kind == "function_call":
            return {**item, "arguments": block.text}
        text = (json_object(block.text) or {}).get("input")
        return {**item, "input": text if isinstance(text, str) else block.text}

    def _is_cut(self, block: Block) -> bool:
        if isinstance(block.first, ToolCall):
            return json_object(block.text) is None
        return block is self.blocks[-1] and self.finish is not None and _STATUSES[self.finish.reason] != "completed"

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"{_KINDS[self._kind(block)][0]}_{block.id}", "output_index": block.index}
        return place if isinstance(block.first, ToolCall) else {**place, "content_index": 0}

    def _text_frame(self, block: Block, stage: str, **text: str) -> Json:
        frame = {"type": f"{_KINDS[self._kind(block)][1]}.{stage}", **self._place(block), **text}
        return {**frame, "logprobs": []} if isinstance(block.first, Text) else frame


def _part(block: Block) -> Json:
    if isinstance(block.first, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
