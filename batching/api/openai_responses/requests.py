"""The body of /v1/responses, and how it becomes a Conversation."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from batching.api.common.message_parts import (
    STRING_AS_PARTS,
    TextOrImage,
    message_content,
    placeholder_for,
    string_as_user_message,
    tool_call,
)
from batching.api.common.request_fields import GenerationFields, TemplateFields
from batching.api.common.structured_output import ANY_OBJECT
from batching.api.common.tagged_record import TaggedRecord
from batching.api.common.unknown_fields import LenientRecord, log_ignored
from batching.api.json_io import Json
from batching.api.openai.content_parts import read_content_part
from batching.api.openai_responses.tools import ResponsesTool, flatten_namespaces, qualify_name
from batching.errors import InvalidRequest
from batching.text.chat.history import join_contents, to_json_text
from batching.types.conversation import Conversation, Message, OutputFormat, Tool

_NOTHING_STORED = "This server stores nothing. Send the whole conversation as input"
_MEDIA_TYPES = {"input_file", "input_audio", "input_video", "image_url"}


class ResponsesPart(TaggedRecord):
    """A ResponsesPart is one part of an item's content, of any type."""

    required_by_type = {"input_text": ("text",), "output_text": ("text",), "input_image": ("image_url",)}

    text: str | None = None
    refusal: str = ""
    image_url: str = ""

    def texts_and_images(self, refuse_in: str | None = None) -> list[TextOrImage]:
        """`refuse_in` is as for `placeholder_for`."""
        image_url = self.image_url if self.type == "input_image" else None
        items = read_content_part(self.type, self.text or self.refusal, image_url, _MEDIA_TYPES)
        return items or [placeholder_for(self.type, refuse_in)]


def _content_of(parts: list[ResponsesPart], refuse_in: str | None = None) -> str | list[Json]:
    return message_content(item for part in parts for item in part.texts_and_images(refuse_in))


class ResponsesItem(TaggedRecord):
    """A ResponsesItem is one item of the input: a message, reasoning, a tool call or a tool's output."""

    required_by_type = {
        "message": ("role",),
        "function_call": ("call_id", "name"),
        "custom_tool_call": ("call_id", "name"),
        "function_call_output": ("call_id", "output"),
        "custom_tool_call_output": ("call_id", "output"),
    }

    type: str = "message"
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
                    message["content"] = join_contents(message["content"], _content_of([part]), "")
            case "message" if self.role == "user":
                refuse_in = "input" if is_question else None
                messages.append({"role": "user", "content": _content_of(self.content, refuse_in)})
            case "message":
                messages.append({"role": "system", "content": _content_of(self.content, refuse_in="input")})
            case "reasoning":
                parts = self.content or self.summary
                if reasoning := message_content(part.text or "" for part in parts):
                    message = _current_assistant_message(messages)
                    message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                call = tool_call(self.call_id, qualify_name(self.namespace, self.name), arguments)
                _current_assistant_message(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                content = to_json_text(self.output) if isinstance(self.output, dict) else _content_of(self.output)
                messages.append({"role": "tool", "tool_call_id": self.call_id, "content": content})
            case "item_reference":
                raise InvalidRequest(f"input: {_NOTHING_STORED}, without item_reference.", "input")
            case "additional_tools":
                pass  # `ResponsesRequest.tools_by_name` reads them
            case other:
                log_ignored("input item", other)


def _current_assistant_message(messages: list[Message]) -> Message:
    """Reasoning, text and tool calls are items of their own, but one message of the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


class ResponsesToolChoice(TaggedRecord):
    """A ResponsesToolChoice says whether the model must call a tool, and which ones it may."""

    required_by_type = {"function": ("name",), "custom": ("name",), "allowed_tools": ("tools",)}

    type: Literal["mode", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    namespace: str | None = None
    name: str = ""
    tools: list[ResponsesTool] = []


class ResponsesTextFormat(TaggedRecord):
    """A ResponsesTextFormat says whether the reply must be JSON, and of which schema."""

    required_by_type = {"json_schema": ("json_schema",)}

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(ANY_OBJECT, alias="schema")

    def as_output_format(self) -> OutputFormat | None:
        return None if self.type == "text" else OutputFormat("json_schema", self.json_schema, "text.format")


class ResponsesTextConfig(LenientRecord):
    """A ResponsesTextConfig holds the reply's format."""

    format: ResponsesTextFormat = ResponsesTextFormat()


class ResponsesReasoning(LenientRecord):
    """A ResponsesReasoning holds the reasoning effort."""

    effort: str | None = None


def _string_as_mode(value: Any) -> Any:
    return {"type": "mode", "mode": value} if isinstance(value, str) else value


class ResponsesRequest(GenerationFields, TemplateFields):
    """A ResponsesRequest is the body of /v1/responses."""

    input: Annotated[list[ResponsesItem], BeforeValidator(string_as_user_message)] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    tools: list[ResponsesTool] = []
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(_string_as_mode)] = ResponsesToolChoice(type="mode")
    parallel_tool_calls: bool = True
    text: ResponsesTextConfig = ResponsesTextConfig()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    metadata: Json = {}
    include: list[str] = []
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _refuse_stored_state(cls, value: Any) -> None:
        if value:
            raise ValueError(f"{_NOTHING_STORED}, and wait for the answer.")

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("This route has no logprobs. Use /v1/chat/completions.")
        return include

    @cached_property
    def tools_by_name(self) -> dict[str, ResponsesTool]:
        """By the name that the model sees."""
        tools = list(self.tools)
        for item in self.input:
            if item.type == "additional_tools":
                tools += item.tools
        return {tool.qualified_name: tool for tool in flatten_namespaces(tools)}

    def translate(self) -> Conversation:
        messages = self._template_messages()
        options = self._common_options(self.text.format.as_output_format())
        choice = self.tool_choice
        return Conversation(
            tuple(messages),
            replace(options, max_tokens=self.max_output_tokens or options.max_tokens),
            tools=self._allowed_functions(),
            tool_choice="required" if choice.name else choice.mode,
            forced_tool=qualify_name(choice.namespace, choice.name) or None,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort or self._effort,
            reasoning_budget=self._thinking_budget,
            streams_tool_calls=self.stream,
            template_variables=self.chat_template_kwargs,
        )

    def _template_messages(self) -> list[Message]:
        messages: list[Message] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        question = next((item for item in reversed(self.input) if item.role not in ("system", "developer")), None)
        for item in self.input:
            item.add_to(messages, is_question=item is question)
        return messages

    def _allowed_functions(self) -> tuple[Tool, ...]:
        """All tools, unless `tool_choice` lists some."""
        allowed = {tool.qualified_name for tool in self.tool_choice.tools} or self.tools_by_name.keys()
        return tuple(tool.as_function() for name, tool in self.tools_by_name.items() if name in allowed)
