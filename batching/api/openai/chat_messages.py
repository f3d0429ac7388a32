"""The messages of a chat completion request, and how they become the messages that a chat template takes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from batching.api.common.message_parts import as_parts, inline_image_part
from batching.api.json_io import Json, parse_json_object
from batching.api.openai.content_parts import read_content_part
from batching.settings import Record
from batching.text.chat.history import join_contents
from batching.types.conversation import Message

_MEDIA_TYPES = {"image_url", "input_image", "image", "input_audio", "audio", "audio_url", "video", "video_url", "file"}
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}


def _parse_part(part: Any) -> list[Json]:
    """Some clients write every field of every type, so the type decides. Without one, all that is there counts."""
    if isinstance(part, str):
        return as_parts([part])
    fields = part if isinstance(part, dict) else {}
    part_type = str(fields.get("type") or "")
    may_have_image = not part_type or "image" in part_type
    image_url = _image_url_of(fields) if may_have_image else None
    items = read_content_part(part_type, _text_of(fields), image_url, _MEDIA_TYPES)
    if items is None:
        raise ValueError(
            f"A part must have `text` or `image_url`, and this one of the type {part_type[:80]!r} cannot be read"
        )
    return as_parts(items)


def _text_of(part: Json) -> str | None:
    texts = [value for value in (part.get("text"), part.get("refusal")) if isinstance(value, str)]
    return "".join(texts) if texts else None


def _image_url_of(part: Json) -> str | None:
    source = part.get("image_url")
    url = source.get("url") if isinstance(source, dict) else source
    return url if isinstance(url, str) and url else None


def _parse_content(content: Any) -> Any:
    """One string, unless it has images."""
    if not isinstance(content, list):
        return content
    parts = [part for raw_part in content for part in _parse_part(raw_part)]
    if any(part["type"] == "image" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)


def _parse_images(images: Any) -> Any:
    if not isinstance(images, list):
        return images
    parts = []
    for image in images:
        if isinstance(image, str):
            parts.append(inline_image_part(image))
        else:
            parts += _parse_part(image)
    return parts


class ChatFunctionCall(Record):
    """A ChatFunctionCall is the name and the arguments of a tool call in the history."""

    name: str
    arguments: Any = Field("", validate_default=True)

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Templates expect an object, so what a model once wrote as broken JSON goes back to it inside one."""
        parsed = parse_json_object(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        return parsed if isinstance(parsed, dict) else {"arguments": arguments}


class ChatToolCall(Record):
    """A ChatToolCall is a tool call that the assistant made earlier."""

    id: str | None = None
    type: str = "function"
    function: ChatFunctionCall


class ChatMessage(Record):
    """A ChatMessage is one message of a chat completion request."""

    model_config = ConfigDict(extra="allow")  # a template may read any field

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | list[Json], BeforeValidator(_parse_content)] = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    images: Annotated[list[Json], BeforeValidator(_parse_images, json_schema_input_type=list[str | Json])] = []
    """Base64, as in Ollama's messages, or parts."""
    tool_calls: list[ChatToolCall] = []
    function_call: ChatFunctionCall | None = None
    """The older form of one tool call."""
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="after")
    def _refuse_other_media(self) -> Self:
        extra_fields = self.model_extra or {}
        for name in ("audio", "audios", "video", "videos"):
            if extra_fields.get(name):
                raise ValueError(f"`{name}` is not supported. Send text or images")
        return self

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"reasoning", "refusal", "images", "function_call"})
        message["role"] = _TEMPLATE_ROLES.get(self.role, self.role)
        content = join_contents(message["content"], self.refusal)
        message["content"] = join_contents(self.images, content, "") or ""
        reasoning = self.reasoning_content or self.reasoning
        if not reasoning and isinstance(message.get("thinking"), str):  # Ollama's name
            reasoning = message["thinking"]
        message["reasoning_content"] = reasoning
        if self.function_call and not self.tool_calls:
            message["tool_calls"] = [ChatToolCall(function=self.function_call).model_dump(exclude_none=True)]
        # Templates test whether a field is there at all.
        return {name: value for name, value in message.items() if value or name == "content"}
