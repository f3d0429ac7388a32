"""/v1/chat/completions: the request, and the route that turns it into a Conversation."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Response
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from batching.api.common.billing_line import without_billing_lines
from batching.api.common.message_parts import string_as_user_message
from batching.api.common.request_fields import TemplateFields, to_effort
from batching.api.engine_protocol import ServingEngine
from batching.api.json_io import Json
from batching.api.openai.chat_messages import ChatMessage
from batching.api.openai.chat_tools import as_function, check_tool, is_custom, parse_tool_choice
from batching.api.openai.chat_writer import ChatCompletionWriter
from batching.api.openai.request_fields import OpenAIFields
from batching.errors import InvalidRequest
from batching.settings import Record
from batching.text.parsers.reasoning import Effort
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Conversation

_Messages = Annotated[
    list[ChatMessage], BeforeValidator(string_as_user_message, json_schema_input_type=str | list[ChatMessage])
]


class ChatReasoning(Record):
    """A ChatReasoning is how OpenRouter's and DeepSeek's clients ask for reasoning."""

    effort: Effort | None = None
    enabled: bool | None = None
    type: str | None = None
    budget_tokens: int | None = Field(None, ge=0, validation_alias=AliasChoices("budget_tokens", "max_tokens"))

    @model_validator(mode="before")
    @classmethod
    def _from_plain_value(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {"enabled": value}
        if isinstance(value, str):
            return {"effort": value}
        return value

    @property
    def requested_effort(self) -> str | None:
        is_enabled = self.type != "disabled" if self.type else self.enabled
        return self.effort or to_effort(is_enabled)


class ChatCompletionRequest(OpenAIFields, TemplateFields):
    """This is the body of a chat completion request."""

    messages: _Messages = Field(min_length=1)
    """A string is one message from the user."""
    tools: list[Annotated[Json, AfterValidator(check_tool)]] = []
    tool_choice: str | Json = "auto"
    """none, auto, required, one tool by its name, or `allowed_tools`."""
    parallel_tool_calls: bool = True
    reasoning: ChatReasoning = Field(ChatReasoning(), validation_alias=AliasChoices("reasoning", "thinking", "think"))
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _refuse_functions(self) -> Self:
        if (self.model_extra or {}).get("functions"):
            raise InvalidRequest("functions: This older form is not supported. Send `tools`.", "functions")
        return self

    @property
    def custom_tool_names(self) -> frozenset[str]:
        return frozenset(tool["custom"]["name"] for tool in self.tools if is_custom(tool))

    def translate(self) -> Conversation:
        tools = tuple(map(as_function, self.tools))
        choice = parse_tool_choice(self.tool_choice, tools)
        wants_logprobs = self.logprobs or self.top_logprobs > 0
        options = self._options(default_max_tokens=None, top_logprobs=self.top_logprobs if wants_logprobs else None)
        thinking_budget = self.reasoning.budget_tokens if self.thinking_token_budget is None else self._thinking_budget
        template_variables = self.chat_template_kwargs
        if not self.add_generation_prompt and not self.continue_final_message:
            template_variables = {"add_generation_prompt": False} | template_variables
        return Conversation(
            without_billing_lines(message.for_template() for message in self.messages),
            options,
            tools=tools,
            allowed_tools=choice.allowed_tools,
            tool_choice=choice.mode,
            forced_tool=choice.forced_tool,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self._effort or self.reasoning.requested_effort,
            reasoning_budget=thinking_budget,
            continue_final_message=self.continue_final_message,
            streams_tool_calls=self.stream and not self.custom_tool_names,  # a part of free text would look whole
            template_variables=template_variables,
        )


def chat_routes(engine: ServingEngine, replies: ReplyGenerator) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions")
    async def chat(body: ChatCompletionRequest) -> Response:
        conversation = body.translate()
        events = replies.reply(conversation)
        model = body.model or engine.first_model
        return ChatCompletionWriter(body, model, conversation.options, events, body.custom_tool_names).response()

    return router
