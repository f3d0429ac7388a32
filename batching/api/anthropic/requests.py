"""The body of /v1/messages, and how it becomes a Conversation."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from batching.api.common.billing_line import strip_billing_line, without_billing_lines
from batching.api.common.message_parts import (
    STRING_AS_PARTS,
    TextOrImage,
    image_part,
    message_content,
    placeholder_for,
)
from batching.api.common.request_fields import UNLIMITED, GenerationFields, TemplateFields
from batching.api.common.tagged_record import TaggedRecord
from batching.api.common.text_files import read_text_file
from batching.api.common.tools import function_tool, tool_call
from batching.api.common.unknown_fields import log_ignored
from batching.api.json_io import Json
from batching.errors import InvalidRequest
from batching.settings import Record, Texts
from batching.text.chat.history import join_contents, to_json_text
from batching.types.conversation import Conversation, Message, OutputFormat, Tool


class AnthropicSource(TaggedRecord):
    """An AnthropicSource is where an image or a document comes from."""

    required_by_type = {"base64": ("media_type", "data"), "url": ("url",), "text": ("data",)}

    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Annotated[list["AnthropicBlock"], STRING_AS_PARTS] = []

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class AnthropicBlock(TaggedRecord):
    """An AnthropicBlock is one content block of a message, of any type."""

    required_by_type = {
        "text": ("text",),
        "image": ("source",),
        "tool_use": ("id", "name"),
        "tool_result": ("tool_use_id",),
    }

    text: str = ""
    source: AnthropicSource | str = ""  # a search result's is a string
    title: str = ""
    context: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: Annotated[list["AnthropicBlock"] | Json, STRING_AS_PARTS] = []  # a tool's result may be an object
    is_error: bool = False

    def texts_and_images(self, refuse_in: str | None = None) -> list[TextOrImage]:
        """`refuse_in` is as for `placeholder_for`."""
        match self.type, self.source:
            case "text", _:
                return [self.text]
            case "image", AnthropicSource(type="base64") as source:
                return [image_part(source.data_url)]
            case "image", AnthropicSource(type="url") as source:
                return [image_part(source.url)]
            case "document", AnthropicSource(type="text") as source:
                return [self.title, self.context, source.data]
            case "document", AnthropicSource(type="base64") as source:
                text = read_text_file(source.data_url)
                if text is not None:
                    return [self.title, self.context, text]
            case "document", AnthropicSource(type="content") as source:
                return [self.title, self.context, *_texts_and_images(source.content, refuse_in)]
            case "search_result", str(address):
                return [self.title, address, *_texts_and_images(self.content, refuse_in)]
            case "tool_reference", _:  # what Claude Code's ToolSearch finds
                return [f"The tool {self.tool_name} can be called now."]
        return [placeholder_for(self.type, refuse_in)]

    def as_tool_message(self) -> Message:
        items = _texts_and_images(self.content)
        if self.is_error:
            items.insert(0, "Error:")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": message_content(items)}


def _texts_and_images(content: list[AnthropicBlock] | Json, refuse_in: str | None = None) -> list[TextOrImage]:
    if isinstance(content, dict):
        return [to_json_text(content)]
    return [item for block in content for item in block.texts_and_images(refuse_in)]


class AnthropicMessage(Record):
    """An AnthropicMessage is one turn. A user's turn also holds the results of the tool calls before it."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[list[AnthropicBlock], STRING_AS_PARTS]

    def for_template(self, is_question: bool) -> list[Message]:
        """A message for each tool result, and then one for the rest. The question is the user's last turn."""
        if self.role == "assistant":
            return [self._as_assistant_message()]
        messages = [block.as_tool_message() for block in self.content if block.type == "tool_result"]
        other_blocks = [block for block in self.content if block.type != "tool_result"]
        refuse_in = "messages" if is_question and not messages else None
        items = _texts_and_images(other_blocks, refuse_in)
        if items or not messages:
            messages.append({"role": self.role, "content": message_content(items)})
        return messages

    def _as_assistant_message(self) -> Message:
        message: Message = {"role": "assistant", "content": ""}
        for block in self.content:
            if block.type in ("text", "image", "document", "search_result"):
                content = message_content(block.texts_and_images())
                message["content"] = join_contents(message["content"], content, "\n")
            elif block.type == "thinking":
                message["reasoning_content"] = join_contents(message.get("reasoning_content"), block.thinking, "\n")
            elif block.type == "tool_use":
                message.setdefault("tool_calls", []).append(tool_call(block.id, block.name, block.input))
            else:
                log_ignored("content type", block.type)
        return message


class AnthropicTool(TaggedRecord):
    """An AnthropicTool is a tool that the model may call. All types but `custom` are hosted, and are ignored."""

    required_by_type = {"custom": ("name", "input_schema")}

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}
    eager_input_streaming: bool = True


class AnthropicToolChoice(TaggedRecord):
    """An AnthropicToolChoice says whether the model must call a tool, and which."""

    required_by_type = {"tool": ("name",)}

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @property
    def mode(self) -> Literal["auto", "none", "required"]:
        if self.type == "any" or self.type == "tool":
            return "required"
        return self.type


class AnthropicThinking(Record):
    """AnthropicThinking switches reasoning on or off, and bounds it."""

    type: str | None = None
    budget_tokens: int | None = Field(None, ge=0)


class AnthropicOutputFormat(Record):
    """An AnthropicOutputFormat is the JSON schema that the reply must fit."""

    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class AnthropicOutputConfig(Record):
    """An AnthropicOutputConfig sets the reasoning effort and the reply's format."""

    effort: str | None = None
    format: AnthropicOutputFormat | None = None


class AnthropicRequest(GenerationFields, TemplateFields):
    """An AnthropicRequest is the body of /v1/messages."""

    messages: list[AnthropicMessage] = Field(min_length=1)
    system: Annotated[list[AnthropicBlock], STRING_AS_PARTS] = []
    max_tokens: int | None = Field(None, ge=UNLIMITED)
    """0 only fills the prefix cache."""
    stream: bool = False
    stop: Texts = Field((), validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: AnthropicThinking = AnthropicThinking()
    effort: str | None = None
    output_config: AnthropicOutputConfig = AnthropicOutputConfig()
    output_format: AnthropicOutputFormat | None = None
    """The earlier name of output_config.format."""

    def translate(self) -> Conversation:
        messages = self._template_messages()
        last = messages[-1]
        budget = self.thinking.budget_tokens
        return Conversation(
            without_billing_lines(messages),
            self._common_options(self._dialect_format()),
            tools=tuple(self._function_tools()),
            tool_choice=self.tool_choice.mode,
            forced_tool=self.tool_choice.name if self.tool_choice.type == "tool" else None,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._requested_effort(),
            reasoning_budget=self._thinking_budget if budget is None else budget,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
            streams_tool_calls=self.stream and all(tool.eager_input_streaming for tool in self.tools),
            template_variables=self.chat_template_kwargs,
        )

    def _template_messages(self) -> list[Message]:
        messages: list[Message] = []
        if system_prompt := self._system_prompt():
            messages.append({"role": "system", "content": system_prompt})
        question = next((turn for turn in reversed(self.messages) if turn.role == "user"), None)
        for turn in self.messages:
            messages += turn.for_template(is_question=turn is question)
        return messages

    def _system_prompt(self) -> str | list[Json]:
        for block in self.system:
            if block.type != "text":
                raise InvalidRequest(f"system: It takes only text. Put the {block.type} in a message.", "system")
        return message_content(strip_billing_line(block.text) for block in self.system)

    def _dialect_format(self) -> OutputFormat | None:
        if requested := self.output_config.format or self.output_format:
            return OutputFormat("json_schema", requested.json_schema, "output_config.format")
        return None

    def _requested_effort(self) -> str | None:
        if self.thinking.type == "disabled":
            return "none"
        default = "on" if self.thinking.type else None
        return self.output_config.effort or self.effort or self._effort or default

    def _function_tools(self) -> Iterator[Tool]:
        for tool in self.tools:
            if tool.type == "custom":
                yield function_tool(tool.name, tool.description, tool.input_schema)
            else:
                log_ignored("hosted tool", tool.type)
