"""The messages of a chat completion request, and how they become the messages that a chat template takes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from batching.api.common.message_parts import TextOrImage, as_parts, inline_image_part, message_content
from batching.api.common.tools import tool_call
from batching.api.json_io import Json
from batching.api.openai.content_parts import read_content_part, read_file_part
from batching.settings import Record
from batching.text.chat.history import join_contents
from batching.types.conversation import Message

_MEDIA_TYPES = {"image_url", "input_image", "image", "input_audio", "audio", "audio_url", "video", "video_url", "file"}
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}


def _parse_part(part: Any) -> list[TextOrImage]:
    """Some clients write every field of every type, so the type decides. Without one, all that is there counts."""
    if isinstance(part, str):
        return [part]
    fields = part if isinstance(part, dict) else {}
    part_type = str(fields.get("type") or "")
    if part_type == "file":
        return _parse_file(fields.get("file"))
    may_have_image = not part_type or "image" in part_type
    image_url = _image_url_of(fields) if may_have_image else None
    items = read_content_part(part_type, _text_of(fields), image_url, _MEDIA_TYPES)
    if items is None:
        raise ValueError(
            f"A part must have `text` or `image_url`, and this one of the type {part_type[:80]!r} cannot be read"
        )
    return items


def _parse_file(file: Any) -> list[TextOrImage]:
    fields = file if isinstance(file, dict) else {}
    items = read_file_part(str(fields.get("filename") or ""), str(fields.get("file_data")))
    if items is None:
        raise ValueError("A part of the type 'file' must have a text file in `file_data`, as a data URL")
    return items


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
    return message_content((item for part in content for item in _parse_part(part)), separator="\n")


def _parse_images(images: Any) -> Any:
    if not isinstance(images, list):
        return images
    parts = []
    for image in images:
        if isinstance(image, str):
            parts.append(inline_image_part(image))
        else:
            parts += as_parts(_parse_part(image))
    return parts


class ChatFunctionCall(Record):
    """A ChatFunctionCall is the name and the arguments of a tool call in the history."""

    name: str
    arguments: Any = ""


class ChatCustomCall(Record):
    """A ChatCustomCall is the name and the free text of a call to a custom tool."""

    name: str
    input: str = ""


class ChatToolCall(Record):
    """A ChatToolCall is a tool call that the assistant made earlier."""

    id: str | None = None
    function: ChatFunctionCall | None = None
    custom: ChatCustomCall | None = None

    @model_validator(mode="after")
    def _require_a_call(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError("A tool call must have `function` or `custom`")
        return self

    def for_template(self) -> Json:
        if self.custom:
            return tool_call(self.id, self.custom.name, {"input": self.custom.input})
        assert self.function
        return tool_call(self.id, self.function.name, self.function.arguments)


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
        rewritten = {"reasoning", "refusal", "images", "tool_calls", "function_call"}
        message = self.model_dump(exclude_none=True, exclude=rewritten)
        message["role"] = _TEMPLATE_ROLES.get(self.role, self.role)
        content = join_contents(message["content"], self.refusal)
        message["content"] = join_contents(self.images, content, "") or ""
        reasoning = self.reasoning_content or self.reasoning
        if not reasoning and isinstance(message.get("thinking"), str):  # Ollama's name
            reasoning = message["thinking"]
        message["reasoning_content"] = reasoning
        tool_calls = self.tool_calls
        if self.function_call and not tool_calls:
            tool_calls = [ChatToolCall(function=self.function_call)]
        message["tool_calls"] = [call.for_template() for call in tool_calls]
        # Templates test whether a field is there at all.
        return {name: value for name, value in message.items() if value or name == "content"}
