"""The body of /v1/responses, as a conversation."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from batching.api.common.message_parts import AS_PARTS, Lenient, Tagged, content_of, image, placeholder, tool_call
from batching.api.common.request_fields import Generation, TemplateFields
from batching.api.common.unknown_fields import log_ignored
from batching.api.openai_responses.tools import Offer, flat_name, flattened
from batching.api.responses import Json
from batching.errors import InvalidRequest
from batching.text.chat.history import as_text, joined
from batching.types.conversation import Conversation, Message, OutputFormat

_NOTHING_STORED = "This server stores nothing. Send the whole conversation as input"
_TEXT_TYPES = {"text", "input_text", "output_text", "refusal"}
_FILE_TYPES = {"input_file", "input_audio", "input_video", "image_url"}


class Piece(Tagged):
    needs = {"input_text": ("text",), "output_text": ("text",), "input_image": ("image_url",)}

    text: str | None = None
    refusal: str = ""
    image_url: str = ""

    def read(self, asked_in: str | None = None) -> str | Json:
        if self.type == "input_image":
            return image(self.image_url)
        if self.type in _TEXT_TYPES or (self.text and self.type not in _FILE_TYPES):
            return self.text or self.refusal
        return placeholder(self.type, asked_in)


class Item(Tagged):
    needs = {
        "message": ("role",),
        **dict.fromkeys(("function_call", "custom_tool_call"), ("call_id", "name")),
        **dict.fromkeys(("function_call_output", "custom_tool_call_output"), ("call_id", "output")),
    }

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Annotated[list[Piece], AS_PARTS] = []
    summary: list[Piece] = []
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = ""
    input: str = ""
    output: Annotated[list[Piece] | Json, AS_PARTS] = []  # some clients send a result's own object
    tools: list[Offer] = []

    def add_to(self, messages: list[Message], is_last: bool) -> None:
        match self.type:
            case "message" if self.role == "assistant":
                turn = _open_turn(messages)
                for piece in self.content:
                    turn["content"] = joined(turn["content"], content_of([piece.read()]), "")
            case "message":
                asked_in = "input" if is_last or self.role != "user" else None
                content = content_of(piece.read(asked_in) for piece in self.content)
                messages.append({"role": "user" if self.role == "user" else "system", "content": content})
            case "reasoning":
                if thought := content_of(piece.text or "" for piece in self.content or self.summary):
                    turn = _open_turn(messages)
                    turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                call = tool_call(self.call_id, flat_name(self.namespace, self.name), arguments)
                _open_turn(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                output = self.output
                content = as_text(output) if isinstance(output, dict) else content_of(each.read() for each in output)
                messages.append({"role": "tool", "tool_call_id": self.call_id, "content": content})
            case "item_reference":
                raise InvalidRequest(f"input: {_NOTHING_STORED}, without item_reference.", "input")
            case other if other != "additional_tools":
                log_ignored("input item", other)


def _open_turn(messages: list[Message]) -> Message:
    """A thought, a text and calls are items of their own, but one turn of the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


class ToolChoice(Tagged):
    needs = {"function": ("name",), "custom": ("name",), "allowed_tools": ("tools",)}

    type: Literal["mode", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    namespace: str | None = None
    name: str = ""
    tools: list[Offer] = []


class TextFormat(Tagged):
    needs = {"json_schema": ("json_schema",)}

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field({"type": "object"}, alias="schema")


class TextConfig(Lenient):
    format: TextFormat = TextFormat()


class ReasoningConfig(Lenient):
    effort: str | None = None


_AS_ITEMS = BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given)
_AS_CHOICE = BeforeValidator(lambda given: {"type": "mode", "mode": given} if isinstance(given, str) else given)


class ResponsesBody(Generation, TemplateFields):
    input: Annotated[list[Item], _AS_ITEMS] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    tools: list[Offer] = []
    tool_choice: Annotated[ToolChoice, _AS_CHOICE] = ToolChoice(type="mode")
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    metadata: Json = {}
    include: list[str] = []
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _needs_storage(cls, given: Any) -> None:
        if given:
            raise ValueError(f"{_NOTHING_STORED}, and wait for the answer.")

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("This route has no logprobs. Use /v1/chat/completions.")
        return include

    @cached_property
    def offers(self) -> dict[str, Offer]:
        """By the name that the model sees."""
        added = [offer for item in self.input if item.type == "additional_tools" for offer in item.tools]
        return {offer.flat_name: offer for offer in flattened([*self.tools, *added])}

    def translate(self) -> Conversation:
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        question = next((item for item in reversed(self.input) if item.role not in ("system", "developer")), None)
        for item in self.input:
            item.add_to(messages, item is question)
        wanted, choice = self.text.format, self.tool_choice
        format = None if wanted.type == "text" else OutputFormat("json_schema", wanted.json_schema, "text.format")
        allowed = {offer.flat_name for offer in choice.tools} or self.offers
        options = self._common_options(format)
        return Conversation(
            tuple(messages),
            replace(options, max_tokens=self.max_output_tokens or options.max_tokens),
            tuple(offer.as_function() for name, offer in self.offers.items() if name in allowed),
            tool_choice="required" if choice.name else choice.mode,
            forced_tool=flat_name(choice.namespace, choice.name) or None,
            parallel_tool_calls=self.parallel_tool_calls,
            effort=self.reasoning.effort or self._effort,
            thinking_budget=self._thinking_budget,
            streams_calls=self.stream,
            template_variables=self.chat_template_kwargs,
        )
