"""The parts of messages, and tools, as the dialects' requests share them."""

import json
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from batching.api.common.unknown_fields import log_ignored, review
from batching.api.responses import Json
from batching.errors import InvalidRequest
from batching.settings import Record
from batching.types.conversation import Tool

# A plain string stands for a list of one text part.
AS_PARTS = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)


class Lenient(Record):
    """This is a record that accepts fields which it does not declare, unless ignoring one would change the reply."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _review_other_fields(self) -> Self:
        review(self.model_extra or {})
        return self


class Tagged(Record):
    """One record for all of a union's types, so that an error names one field and an unknown type is none."""

    needs: ClassVar[dict[str, tuple[str, ...]]]  # fields, by type
    type: str

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        for name in self.needs.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"The type {self.type} needs {type(self).model_fields[name].alias or name}")
        return self


def placeholder(kind: str, asked_in: str | None) -> str:
    """For content that no model here reads. In the question itself it is an error; in the history it must not be."""
    if asked_in:
        raise InvalidRequest(f"{asked_in}: Content of the type {kind} is not supported. Send text or images.", asked_in)
    log_ignored("content type", kind)
    return f"[{kind} left out]"


def content_of(parts: Iterable[str | Json]) -> str | list[Json]:
    """Of texts and `image`s."""
    kept = [part for part in parts if part]
    if all(isinstance(part, str) for part in kept):
        return "\n\n".join(map(str, kept))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in kept]


def image(url: str) -> Json:
    return {"type": "image", "url": url}


def inline_image(data: str) -> Json:
    """Ollama's clients send bare base64."""
    return image(data if data.startswith("data:") else f"data:image/*;base64,{data}")


def tool(name: str, description: str, parameters: Json | None) -> Tool:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def tool_call(call_id: str | None, name: str, arguments: Any) -> Json:
    """What a model once wrote as broken JSON goes back to it as it was."""
    if isinstance(arguments, str) and (parsed := json_object(arguments or "{}")) is not None:
        arguments = parsed
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call


def json_object(text: str) -> Json | None:
    try:
        return parsed if isinstance(parsed := json.loads(text), dict) else None
    except (ValueError, RecursionError):
        return None
