"""Joins a request's input to the stored responses that it refers to."""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from batching.api.json_io import Json, to_json
from batching.api.openai_responses.ids import response_id_of_item
from batching.api.openai_responses.items import ResponsesItem
from batching.api.openai_responses.store import ResponseStore, StoredResponse
from batching.api.openai_responses.tools import ResponsesTool
from batching.budget import Claim
from batching.errors import InvalidRequest, UnknownPreviousResponse
from batching.types.conversation import Message

NOT_STORED = "It may have been made with store: false, deleted, evicted (--max-response-store), or lost in a restart."
_PARSED_COPIES = 3  # of a stored text, as for a body


@dataclass(slots=True)
class History:
    """A History is what a conversation's items amount to. Instructions are each request's own, and not part of it."""

    messages: list[Message] = field(default_factory=list)
    additional_tools: list[ResponsesTool] = field(default_factory=list)

    @classmethod
    def after(cls, response: StoredResponse) -> Self:
        """The history that ends with this response's output."""
        messages, tools = json.loads(response.history)
        history = cls(messages, [ResponsesTool.model_validate(tool) for tool in tools])
        history.extend([ResponsesItem.model_validate(item) for item in json.loads(response.body)["output"]])
        return history

    def extend(self, items: list[ResponsesItem]) -> None:
        question = next((item for item in reversed(items) if item.role not in ("system", "developer")), None)
        for item in items:
            if item.type == "additional_tools":
                self.additional_tools += item.tools
            else:
                item.add_to(self.messages, is_question=item is question)

    def to_json(self) -> str:
        tools = [tool.model_dump(exclude_unset=True) for tool in self.additional_tools]
        try:
            return to_json([self.messages, tools])
        except RecursionError:  # a tool call's arguments come as a string, whose depth no limit has checked
            raise InvalidRequest("input: A tool call's arguments are nested too deeply.", "input") from None


async def load_history(
    previous_id: str | None, items: list[ResponsesItem], store: ResponseStore, memory: Claim
) -> History:
    """A short request can name much stored text, so `memory` is charged for that."""
    previous = store.get(previous_id) if previous_id else None
    if previous_id and previous is None:
        problem = f"Previous response with id {previous_id[:80]!r} not found. {NOT_STORED}"
        raise UnknownPreviousResponse(problem, "previous_response_id")
    if previous:
        memory.take(_PARSED_COPIES * previous.size_bytes)

    referenced_bodies: dict[str, str] = {}  # by the response's id
    for reference in _references(items):
        response_id = response_id_of_item(reference.id)
        response = store.get(response_id)
        if response is None:
            raise _unknown_item(reference)
        referenced_bodies[response_id] = response.body
    memory.take(_PARSED_COPIES * sum(map(len, referenced_bodies.values())))

    def build() -> History:
        history = History.after(previous) if previous else History()
        history.extend(_resolve_references(items, referenced_bodies.values()))
        return history

    return await asyncio.to_thread(build)


def _references(items: list[ResponsesItem]) -> list[ResponsesItem]:
    """Each item may be named once, or a small body could stand for any amount of text."""
    references = [item for item in items if item.type == "item_reference"]
    if len({reference.id for reference in references}) < len(references):
        raise InvalidRequest("input: Two item references have the same id.", "input")
    return references


def _resolve_references(items: list[ResponsesItem], bodies: Iterable[str]) -> list[ResponsesItem]:
    stored_items: dict[str, Json] = {item["id"]: item for body in bodies for item in json.loads(body)["output"]}
    resolved = []
    for item in items:
        if item.type != "item_reference":
            resolved.append(item)
        elif item.id in stored_items:
            resolved.append(ResponsesItem.model_validate(stored_items[item.id]))
        else:
            raise _unknown_item(item)
    return resolved


def _unknown_item(reference: ResponsesItem) -> InvalidRequest:
    return InvalidRequest(f"input: No stored response has the item {reference.id[:80]!r}. {NOT_STORED}", "input")
