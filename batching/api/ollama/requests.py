"""The bodies of Ollama's routes, as conversations and prompts."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, StrictInt, ValidationError, model_validator

from batching.api.common.message_parts import Lenient, content_of, inline_image, tool, tool_call
from batching.api.common.request_fields import Generation, Queued, TemplateFields, effort_of
from batching.api.common.unknown_fields import log_ignored, review
from batching.api.responses import Json
from batching.errors import InvalidRequest
from batching.registry.importers.ollama.values import Imported
from batching.settings import Record, Sampling, explain_all, listed
from batching.types.caller import require_admin
from batching.types.conversation import Conversation, Message, Options, OutputFormat, RawPrompts

_Duration = Annotated[str, Field(pattern=r"^[-+]?([0-9.]+(ns|us|µs|ms|s|m|h)?)+$")]


class Named(Lenient):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


class Loads(Named, Queued):
    keep_alive: float | _Duration | None = None
    """0 unloads the model afterwards. Other times are left to --idle-timeout."""

    @property
    def unloads(self) -> bool:
        if stays := re.search("[1-9]", str(self.keep_alive)):
            log_ignored("field", "keep_alive, other than 0")
        return self.keep_alive is not None and not stays

    @model_validator(mode="after")
    def _check_right_to_unload(self) -> Self:
        if self.unloads:
            require_admin("unload a model, as keep_alive: 0 does")
        return self


def _reviewed(options: Json) -> Json:
    try:
        imported = Imported(params={name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        raise ValueError(explain_all(error).removeprefix("params: ")) from None
    unused = {"num_ctx", *imported.unused_params}  # a request never reloads a model
    review({name: value for name, value in imported.params.items() if name in unused}, "option")
    return imported.params


class Writes(Loads, Generation, TemplateFields):
    stream: bool = True
    options: Annotated[Json, AfterValidator(_reviewed)] = {}
    """Named as a Modelfile's parameters are."""
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    def _options(self) -> Options:
        given = Imported(params=self.options).settings
        schema = {"type": "object"} if self.format == "json" else self.format
        options = self._common_options(OutputFormat("json_schema", schema, "format") if schema else None)
        return replace(
            options,
            sampling=Sampling.layered(given, self),
            max_tokens=given.max_tokens or options.max_tokens,
            seed=options.seed if given.seed is None else given.seed,
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )

    @property
    def _think(self) -> str | None:
        return effort_of(self.think) or self._effort


class Function(Record):
    name: str
    description: str = ""
    parameters: Json | None = None
    arguments: Any = {}


class Functional(Record):
    """A tool, or a call to one."""

    id: str | None = None
    function: Function


class Turn(Record):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(lambda role: str(role).lower())]
    content: str = ""
    thinking: str = Field("", validation_alias=AliasChoices("thinking", "reasoning_content", "reasoning"))
    images: list[str] = []
    tool_calls: list[Functional] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def for_template(self) -> Message:
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        others = {
            "reasoning_content": self.thinking,
            "tool_calls": calls,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role, "content": content_of([*map(inline_image, self.images), self.content])}
        return message | {name: value for name, value in others.items() if value}


class ChatBody(Writes):
    messages: list[Turn] = []
    """None at all loads the model."""
    tools: list[Functional] = []

    def translate(self) -> Conversation:
        functions, last = (each.function for each in self.tools), self.messages[-1]
        return Conversation(
            tuple(turn.for_template() for turn in self.messages),
            self._options(),
            tuple(tool(function.name, function.description, function.parameters) for function in functions),
            effort=self._think,
            thinking_budget=self._thinking_budget,
            template_variables=self.chat_template_kwargs,
            continues=last.role == "assistant" and not last.tool_calls,
        )


class GenerateBody(Writes):
    prompt: str = ""
    """An empty one loads the model."""
    suffix: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False
    context: list[StrictInt] = []
    template: str = ""

    def translate(self) -> Conversation | RawPrompts:
        if self.template:
            raise InvalidRequest(
                "template: Not supported in a request. Use raw, or the server's --template.", "template"
            )
        if self.images and (self.raw or self.suffix or self.context):
            raise InvalidRequest("images: They cannot go with raw, suffix or context. Use /api/chat.", "images")
        if (self.raw or self.suffix) and (self.system or self.context):
            field = "raw" if self.raw else "suffix"
            raise InvalidRequest(f"{field}: It cannot go with system or context.", field)
        if self.raw or self.suffix:
            return RawPrompts((self.prompt,), self._options(), self.suffix)
        question = Turn(role="user", content=self.prompt, images=self.images).for_template()
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Conversation(
            (*system, question),
            self._options(),
            effort=self._think,
            thinking_budget=self._thinking_budget,
            template_variables=self.chat_template_kwargs,
        )


class EmbedBody(Loads):
    input: Annotated[list[str], BeforeValidator(lambda given: listed(given) if isinstance(given, str) else given)] = (
        Field([], validation_alias=AliasChoices("input", "prompt"))
    )
    """None at all loads the model."""
    truncate: bool = True
    dimensions: int = Field(0, ge=0)
