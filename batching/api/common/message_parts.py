"""Builds a message's content, tools and tool calls as chat templates take them, whichever dialect sent them."""

from collections.abc import Iterable
from typing import Any

from pydantic import BeforeValidator

from batching.api.common.unknown_fields import log_ignored
from batching.api.json_io import Json, parse_json_object
from batching.errors import InvalidRequest
from batching.types.conversation import Tool

TextOrImage = str | Json  # a text, or an `image_part`


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image", "url": url}


def inline_image_part(data: str) -> Json:
    """From a data URL, or the bare base64 that Ollama's clients send."""
    url = data if data.startswith("data:") else f"data:image/*;base64,{data}"
    return image_part(url)


# A plain string stands for a list of one text part.
STRING_AS_PARTS = BeforeValidator(lambda value: [text_part(value)] if isinstance(value, str) else value)


def string_as_user_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def placeholder_for(content_type: str, refuse_in: str | None) -> str:
    """The text in place of content that no model here reads.

    In the history such content must not end the conversation. In the question itself it is an error, and `refuse_in`
    names the request's field.
    """
    if refuse_in:
        problem = f"Content of the type {content_type} is not supported. Send text or images."
        raise InvalidRequest(f"{refuse_in}: {problem}", refuse_in)
    log_ignored("content type", content_type)
    return f"[{content_type} left out]"


def message_content(items: Iterable[TextOrImage]) -> str | list[Json]:
    """One string, unless there are images."""
    kept = [item for item in items if item]
    texts = [item for item in kept if isinstance(item, str)]
    if len(texts) == len(kept):
        return "\n\n".join(texts)
    return as_parts(kept)


def as_parts(items: Iterable[TextOrImage]) -> list[Json]:
    return [text_part(item) if isinstance(item, str) else item for item in items]


def function_tool(name: str, description: str, parameters: Json | None) -> Tool:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def tool_call(call_id: str | None, name: str, arguments: Any) -> Json:
    """Arguments that a model once wrote as broken JSON go back to it as they were."""
    if isinstance(arguments, str):
        parsed = parse_json_object(arguments or "{}")
        if parsed is not None:
            arguments = parsed
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call
