"""The items of a Responses conversation, and how they become the messages that a chat template takes."""

from typing import Annotated, Any, Literal

from batching.api.common.message_parts import STRING_AS_PARTS, TextOrImage, message_content, placeholder_for
from batching.api.common.tagged_record import TaggedRecord
from batching.api.common.tools import tool_call
from batching.api.common.unknown_fields import log_ignored
from batching.api.json_io import Json
from batching.api.openai.content_parts import read_content_part, read_file_part
from batching.api.openai_responses.tools import ResponsesTool, qualify_name
from batching.text.chat.history import join_contents, to_json_text
from batching.types.conversation import Message

_MEDIA_TYPES = {"input_audio", "input_video", "image_url"}


class ResponsesPart(TaggedRecord):
    """A ResponsesPart is one part of an item's content, of any type."""

    required_by_type = {"input_text": ("text",), "output_text": ("text",), "input_image": ("image_url",)}

    text: str | None = None
    refusal: str = ""
    image_url: str = ""
    filename: str = ""
    file_data: str = ""

    def texts_and_images(self, refuse_in: str | None = None) -> list[TextOrImage]:
        """`refuse_in` is as for `placeholder_for`."""
        if self.type == "input_file":
            items = read_file_part(self.filename, self.file_data)
        else:
            image_url = self.image_url if self.type == "input_image" else None
            items = read_content_part(self.type, self.text or self.refusal, image_url, _MEDIA_TYPES)
        return items or [placeholder_for(self.type, refuse_in)]


def _content_of(parts: list[ResponsesPart], refuse_in: str | None = None) -> str | list[Json]:
    return message_content(item for part in parts for item in part.texts_and_images(refuse_in))


class ResponsesItem(TaggedRecord):
    """A ResponsesItem is one item of the input: a message, reasoning, a tool call or a tool's output."""

    required_by_type = {
        "message": ("role",),
        "item_reference": ("id",),
        "function_call": ("call_id", "name"),
        "custom_tool_call": ("call_id", "name"),
        "function_call_output": ("call_id", "output"),
        "custom_tool_call_output": ("call_id", "output"),
    }

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Annotated[list[ResponsesPart], STRING_AS_PARTS] = []
    summary: list[ResponsesPart] = []
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = ""
    input: str = ""
    output: Annotated[list[ResponsesPart] | Json, STRING_AS_PARTS] = []  # some clients send a result's own object
    tools: list[ResponsesTool] = []

    def add_to(self, messages: list[Message], is_question: bool) -> None:
        """The question is the last item that is no instruction."""
        match self.type:
            case "message" if self.role == "assistant":
                message = _current_assistant_message(messages)
                for part in self.content:
                    message["content"] = join_contents(message["content"], _content_of([part]), "\n")
            case "message" if self.role == "user":
                refuse_in = "input" if is_question else None
                messages.append({"role": "user", "content": _content_of(self.content, refuse_in)})
            case "message":
                messages.append({"role": "system", "content": _content_of(self.content, refuse_in="input")})
            case "reasoning":
                parts = self.content or self.summary
                if reasoning := message_content(part.text or "" for part in parts):
                    message = _current_assistant_message(messages)
                    message["reasoning_content"] = join_contents(message.get("reasoning_content"), reasoning, "\n")
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                call = tool_call(self.call_id, qualify_name(self.namespace, self.name), arguments)
                _current_assistant_message(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                content = to_json_text(self.output) if isinstance(self.output, dict) else _content_of(self.output)
                messages.append({"role": "tool", "tool_call_id": self.call_id, "content": content})
            case other:
                log_ignored("input item", other)


def _current_assistant_message(messages: list[Message]) -> Message:
    """Reasoning, text and tool calls are items of their own, but one message of the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
