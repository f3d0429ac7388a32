"""The body of /v1/responses, and how it becomes a Conversation."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from batching.api.common.billing_line import without_billing_lines
from batching.api.common.message_parts import string_as_user_message
from batching.api.common.request_fields import GenerationFields, TemplateFields, TokenLimit
from batching.api.common.structured_output import ANY_OBJECT
from batching.api.common.tagged_record import TaggedRecord
from batching.api.common.tools import check_allowed_tools
from batching.api.common.unknown_fields import LenientRecord
from batching.api.json_io import Json
from batching.api.openai_responses.history import History
from batching.api.openai_responses.items import ResponsesItem
from batching.api.openai_responses.tools import ResponsesTool, flatten_namespaces, qualify_name
from batching.errors import InvalidRequest
from batching.text.parsers.reasoning import Effort
from batching.types.conversation import Conversation, OutputFormat, Tool


class ResponsesToolChoice(TaggedRecord):
    """A ResponsesToolChoice says whether the model must call a tool, and which ones it may."""

    required_by_type = {"function": ("name",), "custom": ("name",), "allowed_tools": ("tools",)}

    type: Literal["mode", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "none", "required"] = "auto"
    namespace: str | None = None
    name: str = ""
    tools: list[ResponsesTool] = []

    def allowed_among(self, tools: tuple[Tool, ...]) -> frozenset[str] | None:
        """As `Conversation.allowed_tools`."""
        if self.type != "allowed_tools":
            return None
        names = [tool.qualified_name for tool in flatten_namespaces(self.tools)]
        return check_allowed_tools(names, tools, self.mode)

    def echo(self) -> str | Json:
        if self.type == "mode" or self.mode == "none":
            return self.mode
        given = self.model_dump(exclude_unset=True)
        return given | {"mode": self.mode} if self.type == "allowed_tools" else given


class ResponsesTextFormat(TaggedRecord):
    """A ResponsesTextFormat says whether the reply must be JSON, and of which schema."""

    required_by_type = {"json_schema": ("json_schema",)}

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(ANY_OBJECT, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool | None = None

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude_none=True)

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

    input: Annotated[list[ResponsesItem], BeforeValidator(string_as_user_message)] = []
    previous_response_id: str | None = None
    """A stored response, whose input and output come before this input."""
    store: bool = True
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    stream: bool = False
    tools: list[ResponsesTool] = []
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(_string_as_mode)] = ResponsesToolChoice(type="mode")
    parallel_tool_calls: bool = True
    text: ResponsesTextConfig = ResponsesTextConfig()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    metadata: Json = {}
    include: list[str] = []
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    @field_validator("conversation", "prompt", "background")
    @classmethod
    def _refuse_other_state(cls, value: Any) -> None:
        if value:
            raise ValueError("This server stores nothing but finished responses. Use previous_response_id.")

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("This route has no logprobs. Use /v1/chat/completions.")
        return include

    @model_validator(mode="after")
    def _require_input(self) -> Self:
        if not self.input and not self.previous_response_id:
            raise InvalidRequest("input: It is required, unless there is a previous_response_id.", "input")
        return self

    def tools_by_name(self, history: History) -> dict[str, ResponsesTool]:
        """By the name that the model sees."""
        return {tool.qualified_name: tool for tool in flatten_namespaces(self.tools + history.additional_tools)}

    def translate(self, history: History) -> Conversation:
        """The history ends with this request's input."""
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = without_billing_lines(instructions + history.messages)
        if not messages:
            raise InvalidRequest("input: It has no item that a model can read.", "input")
        tools = self.tools_by_name(history).values()
        functions = tuple(tool.as_function() for tool in tools)
        has_custom_tool = any(tool.type == "custom" for tool in tools)
        choice = self.tool_choice
        return Conversation(
            messages,
            self._common_options(self.text.format.as_output_format(), self.max_output_tokens),
            tools=functions,
            allowed_tools=choice.allowed_among(functions),
            tool_choice="required" if choice.name else choice.mode,
            forced_tool=qualify_name(choice.namespace, choice.name) or None,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort or self._effort,
            reasoning_budget=self._thinking_budget,
            streams_tool_calls=self.stream and not has_custom_tool,  # a part of free text would look whole
            template_variables=self.chat_template_kwargs,
        )

    def echo(self) -> Json:
        """The fields that a response repeats. A sampling value that the request left to the model is null."""
        effort = self.reasoning.effort or self._effort
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature if "temperature" in self.model_fields_set else None,
            "top_p": self.top_p if "top_p" in self.model_fields_set else None,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": effort if effort in get_args(Effort) else None, "summary": None},
            "tools": [tool.echo() for tool in self.tools],
            "tool_choice": self.tool_choice.echo(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncation": "disabled",
            "background": False,
            "metadata": self.metadata,
        }
