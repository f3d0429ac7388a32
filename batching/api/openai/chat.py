"""/v1/chat/completions."""

import json
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Response
from pydantic import AfterValidator, AliasChoices, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from batching.api.common.message_parts import image, inline_image
from batching.api.common.request_fields import TemplateFields, effort_of
from batching.api.engine_protocol import Serving
from batching.api.openai.request_fields import Body
from batching.api.openai.writer import Answer, Json
from batching.errors import InvalidRequest
from batching.settings import Record
from batching.text.chat.history import joined
from batching.text.parsers.reasoning import Effort
from batching.text.replies import Replies
from batching.types.conversation import (
    Candidate,
    Conversation,
    Event,
    Message,
    Options,
    Part,
    Reasoning,
    ScoredToken,
    Tool,
    ToolCall,
)

_MEDIA_TYPES = {"image_url", "input_image", "image", "input_audio", "audio", "audio_url", "video", "video_url", "file"}


def _content_parts(part: Any) -> list[Json]:
    """Some clients write every field of every type, so the type decides. Without one, all that is there counts."""
    if isinstance(part, str):
        return [{"type": "text", "text": part}]
    fields = part if isinstance(part, dict) else {}
    kind, source = str(fields.get("type") or ""), fields.get("image_url")
    url = source.get("url") if isinstance(source, dict) else source
    images = [image(url)] if url and isinstance(url, str) and (not kind or "image" in kind) else []
    given = [fields.get(name) for name in ("text", "refusal")]
    text = "".join(each for each in given if isinstance(each, str))
    is_plain = kind in ("", "text", "input_text", "output_text", "refusal") and str in map(type, given)
    if images or is_plain or (text and kind not in _MEDIA_TYPES):
        return [*images, {"type": "text", "text": text}] if text or not images else images
    raise ValueError(f"A part must have `text` or `image_url`, and this one of the type {kind[:80]!r} cannot be read")


def _content(content: Any) -> Any:
    """One string, unless it has images."""
    if not isinstance(content, list):
        return content
    parts = [part for given in content for part in _content_parts(given)]
    return parts if any("url" in part for part in parts) else "".join(part["text"] for part in parts)


def _tool(tool: Json) -> Tool:
    """In the client's own order, since templates print it."""
    function: Any = tool.get("function")
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]
    if is_named and isinstance(function.get("parameters") or {}, dict):
        return tool | {"function": {key: value for key, value in function.items() if value is not None}}
    raise ValueError("A tool must have a `function` with a `name`, and with an object for any `parameters`")


class Function(Record):
    name: str
    arguments: Any = Field("", validate_default=True)

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Templates expect an object, so what a model once wrote as broken JSON goes back to it inside one."""
        try:
            found = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            found = arguments
        return found if isinstance(found, dict) else {"arguments": arguments}


class EarlierCall(Record):
    id: str | None = None
    type: str = "function"
    function: Function


def _listed_images(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    return [
        part for each in given for part in ([inline_image(each)] if isinstance(each, str) else _content_parts(each))
    ]


class ChatMessage(Record):
    model_config = ConfigDict(extra="allow")  # a template may read any field

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | list[Json], BeforeValidator(_content)] = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    images: Annotated[list[Json], BeforeValidator(_listed_images, json_schema_input_type=list[str | Json])] = []
    """Base64, as in Ollama's messages, or parts."""
    tool_calls: list[EarlierCall] = []
    function_call: Function | None = None
    """The older form of one tool call."""
    tool_call_id: str = ""
    name: str = ""

    @model_validator(mode="after")
    def _refuse_other_media(self) -> Self:
        for name in ("audio", "audios", "video", "videos"):
            if (self.model_extra or {}).get(name):
                raise ValueError(f"`{name}` is not supported. Send text or images")
        return self

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"reasoning", "refusal", "images", "function_call"})
        message["content"] = joined(self.images, joined(message["content"], self.refusal), "") or ""
        thinking = message.get("thinking")  # Ollama's name
        message["reasoning_content"] = (
            self.reasoning_content or self.reasoning or (isinstance(thinking, str) and thinking)
        )
        if self.function_call and not self.tool_calls:
            message["tool_calls"] = [EarlierCall(function=self.function_call).model_dump(exclude_none=True)]
        message["role"] = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        # Templates test whether a field is there at all.
        return {name: value for name, value in message.items() if value or name == "content"}


class OtherReasoning(Record):
    """This is how OpenRouter's and DeepSeek's clients ask for reasoning."""

    effort: Effort | None = None
    enabled: bool | None = None
    type: str | None = None
    budget_tokens: int | None = Field(None, ge=0, validation_alias=AliasChoices("budget_tokens", "max_tokens"))

    @model_validator(mode="before")
    @classmethod
    def _from_plain_value(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else {"effort": given} if isinstance(given, str) else given

    @property
    def level(self) -> str | None:
        return self.effort or effort_of(self.type != "disabled" if self.type else self.enabled)


def _messages(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ChatBody(Body, TemplateFields):
    messages: Annotated[
        list[ChatMessage], BeforeValidator(_messages, json_schema_input_type=str | list[ChatMessage])
    ] = Field(min_length=1)
    """A string is one message from the user."""
    tools: list[Annotated[Json, AfterValidator(_tool)]] = []
    tool_choice: str | Json = "auto"
    """none, auto, required, or {"type": "function", "function": {"name"}}."""
    parallel_tool_calls: bool = True
    reasoning: OtherReasoning = Field(OtherReasoning(), validation_alias=AliasChoices("reasoning", "thinking", "think"))
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _refuse_functions(self) -> Self:
        if (self.model_extra or {}).get("functions"):
            raise InvalidRequest("functions: This older form is not supported. Send `tools`.", "functions")
        return self

    def translate(self) -> Conversation:
        choice, forced = self._tool_choice()
        prompts_turn = (
            {} if self.add_generation_prompt or self.continue_final_message else {"add_generation_prompt": False}
        )
        return Conversation(
            tuple(message.for_template() for message in self.messages),
            self._options(None, self.top_logprobs if self.logprobs or self.top_logprobs else None),
            tools=tuple(self.tools),
            tool_choice=choice,
            forced_tool=forced,
            parallel_tool_calls=self.parallel_tool_calls,
            effort=self._effort or self.reasoning.level,
            thinking_budget=self.reasoning.budget_tokens
            if self.thinking_token_budget is None
            else self._thinking_budget,
            continues=self.continue_final_message,
            streams_calls=self.stream,
            template_variables=prompts_turn | self.chat_template_kwargs,
        )

    def _tool_choice(self) -> tuple[Literal["auto", "none", "required"], str | None]:
        match self.tool_choice:
            case "auto" | "none" | "required" as choice:
                return choice, None
            case {"function": {"name": str(name)}} if name:
                return "required", name
        raise InvalidRequest(
            'tool_choice: It must be none, auto, required, or {"type": "function", "function": {"name": …}}.',
            "tool_choice",
        )


def _texts(parts: Sequence[Part]) -> Json:
    found: dict[str, list[str]] = {}
    for part in parts:
        if not isinstance(part, ToolCall):
            found.setdefault("reasoning_content" if isinstance(part, Reasoning) else "content", []).append(part.text)
    return {name: "".join(texts) for name, texts in found.items()}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, model: str | None, options: Options, events: AsyncGenerator[Event, None]) -> None:
        super().__init__(body, model, options, events)
        self._begun_calls: set[str] = set()

    def _whole(self, parts: Sequence[Part]) -> Json:
        calls = [_call(part) for part in parts if isinstance(part, ToolCall)]
        message = {"role": "assistant", "content": None if calls else ""} | _texts(parts)
        return {"message": message | {"tool_calls": calls} if calls else message}

    def _part(self, parts: Sequence[Part], is_first: bool) -> Json:
        delta = _texts(parts)
        if calls := [self._piece(part) for part in parts if isinstance(part, ToolCall)]:
            delta["tool_calls"] = calls
        # The role rides with the first text: load generators take the first chunk for the first token.
        return {"delta": {"role": "assistant", "content": None if calls else ""} | delta if is_first else delta}

    def _piece(self, call: ToolCall) -> Json:
        """Clients join all strings of a call's pieces, so its id and name come once."""
        if call.id in self._begun_calls:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._begun_calls.add(call.id)
        return {"index": call.index, **_call(call)}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        def entry(candidate: Candidate) -> Json:
            return {"token": self._shown(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}

        return {"content": [{**entry(token.chosen), "top_logprobs": list(map(entry, token.top))} for token in tokens]}


def chat_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions")
    async def chat(body: ChatBody) -> Response:
        asked = body.translate()
        return ChatAnswer(body, body.model or engine.first_model, asked.options, replies.reply(asked)).response()

    return router
