"""The body of /v1/messages, as a conversation."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from batching.api.common.message_parts import AS_PARTS, Tagged, content_of, image, placeholder, tool, tool_call
from batching.api.common.request_fields import Generation, TemplateFields
from batching.api.common.unknown_fields import log_ignored
from batching.api.responses import Json
from batching.errors import InvalidRequest
from batching.settings import Record, Texts
from batching.text.chat.history import as_text, joined
from batching.types.conversation import Conversation, Message, OutputFormat, Tool

# Claude Code's first line changes with every request, and would keep the prefix cache from ever hitting.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Source(Tagged):
    needs = {"base64": ("media_type", "data"), "url": ("url",), "text": ("data",)}

    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Annotated[list["Piece"], AS_PARTS] = []


class Piece(Tagged):
    needs = {"text": ("text",), "image": ("source",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}

    text: str = ""
    source: Source | str = ""  # a search result's is a string
    title: str = ""
    context: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: Annotated[list["Piece"] | Json, AS_PARTS] = []  # a result may be an object
    is_error: bool = False

    def read(self, asked_in: str | None = None) -> list[str | Json]:
        match self.type, self.source:
            case "text", _:
                return [self.text]
            case "image", Source(type="base64") as source:
                return [image(f"data:{source.media_type};base64,{source.data}")]
            case "image", Source(type="url") as source:
                return [image(source.url)]
            case "document", Source(type="text") as source:
                return [self.title, self.context, source.data]
            case "document", Source(type="content") as source:
                return [self.title, self.context, *_read_all(source.content, asked_in)]
            case "search_result", str(address):
                return [self.title, address, *_read_all(self.content, asked_in)]
            case "tool_reference", _:  # what Claude Code's ToolSearch finds
                return [f"The tool {self.tool_name} can be called now."]
        return [placeholder(self.type, asked_in)]

    def as_result(self) -> Message:
        parts = _read_all(self.content)
        content = content_of(["Error:", *parts] if self.is_error else parts)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


def _read_all(pieces: list[Piece] | Json, asked_in: str | None = None) -> list[str | Json]:
    if isinstance(pieces, dict):
        return [as_text(pieces)]
    return [part for piece in pieces for part in piece.read(asked_in)]


class Turn(Record):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Piece], AS_PARTS]

    def messages(self, is_question: bool) -> Iterator[Message]:
        if self.role == "assistant":
            yield self._as_assistant()
            return
        results = [piece.as_result() for piece in self.content if piece.type == "tool_result"]
        asked_in = "messages" if is_question and not results else None
        others = _read_all([piece for piece in self.content if piece.type != "tool_result"], asked_in)
        yield from results
        if others or not results:
            yield {"role": self.role, "content": content_of(others)}

    def _as_assistant(self) -> Message:
        message: Message = {"role": "assistant", "content": ""}
        for piece in self.content:
            if piece.type in ("text", "image", "document", "search_result"):
                message["content"] = joined(message["content"], content_of(piece.read()), "")
            elif piece.type == "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + piece.thinking
            elif piece.type == "tool_use":
                message.setdefault("tool_calls", []).append(tool_call(piece.id, piece.name, piece.input))
            else:
                log_ignored("content type", piece.type)
        return message


class Offer(Tagged):
    needs = {"custom": ("name", "input_schema")}

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}


class ToolChoice(Tagged):
    needs = {"tool": ("name",)}

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Record):
    type: str | None = None
    budget_tokens: int | None = Field(None, ge=0)


class JsonSchemaFormat(Record):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Record):
    effort: str | None = None
    format: JsonSchemaFormat | None = None


class MessagesBody(Generation, TemplateFields):
    messages: list[Turn] = Field(min_length=1)
    system: Annotated[list[Piece], AS_PARTS] = []
    stream: bool = False
    stop: Texts = Field((), validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: list[Offer] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    effort: str | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchemaFormat | None = None
    """The earlier name of output_config.format."""

    def translate(self) -> Conversation:
        for piece in self.system:
            if piece.type != "text":
                raise InvalidRequest(f"system: It takes only text. Put the {piece.type} in a message.", "system")
        system = content_of(_BILLING_LINE.sub("", piece.text) for piece in self.system)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        question = next((turn for turn in reversed(self.messages) if turn.role == "user"), None)
        for turn in self.messages:
            messages += turn.messages(turn is question)
        wanted, choice = self.output_config.format or self.output_format, self.tool_choice
        format = OutputFormat("json_schema", wanted.json_schema, "output_config.format") if wanted else None
        effort = self.output_config.effort or self.effort or self._effort or ("on" if self.thinking.type else None)
        budget = self.thinking.budget_tokens
        return Conversation(
            tuple(messages),
            self._common_options(format),
            tuple(self._tools()),
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            effort="none" if self.thinking.type == "disabled" else effort,
            thinking_budget=self._thinking_budget if budget is None else budget,
            continues=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            streams_calls=self.stream,
            template_variables=self.chat_template_kwargs,
        )

    def _tools(self) -> Iterator[Tool]:
        for offer in self.tools:
            if offer.type == "custom":
                yield tool(offer.name, offer.description, offer.input_schema)
            else:
                log_ignored("hosted tool", offer.type)
