"""The bodies of OpenAI's requests, and their translation."""

import json
import logging
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator

from batching.errors import InvalidRequest
from batching.settings import Record, Sampling
from batching.text.events import Conversation, Message, Options, RawPrompts

log = logging.getLogger(__name__)

_MAX_TOP_LOGPROBS = 20
# Ignoring these would give an answer of another kind than was asked for. Each may have the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class StreamOptions(Record):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Body(Sampling):
    """A sampling field that a request leaves out comes from the server's flags, the registry or the model."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    """By default, the one that --model names."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    """Takes precedence over max_tokens."""
    n: int = Field(1, ge=1, le=128)
    seed: int = -1
    """-1 is a random one."""
    ignore_eos: bool = False

    @model_validator(mode="after")
    def _review_other_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _UNSUPPORTED:
                _warn_once(f"Requests have the field {name[:80]!r}, which this server ignores.")
            elif value not in _UNSUPPORTED[name]:
                allowed = " or ".join(map(json.dumps, _UNSUPPORTED[name]))
                raise InvalidRequest(f"{name}: This server supports only {allowed}.", name)
        return self

    def _options(self, default_max_tokens: int | None, top_logprobs: int | None) -> Options:
        max_tokens = self.max_completion_tokens or self.max_tokens or default_max_tokens
        seed = None if self.seed == -1 else self.seed
        return Options(self.model, Sampling.layered(self), max_tokens, seed, self.n, self.ignore_eos, top_logprobs)


def _joined_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("Only text parts are supported")
    return "".join(map(str, texts))


class Function(Record):
    name: str
    arguments: Any = ""

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Templates expect an object. What a model once wrote as broken JSON goes back to it as it was."""
        try:
            return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments


class ToolCall(Record):
    id: str | None = None
    type: str = "function"
    function: Function


class ChatMessage(Record):
    model_config = ConfigDict(extra="allow")  # templates read fields such as `name` and `tool_call_id`

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str, BeforeValidator(_joined_text, json_schema_input_type=str | list[dict[str, Any]])] = ""
    tool_calls: list[ToolCall] = []

    def for_template(self) -> Message:
        # Templates test whether `tool_calls` is there at all.
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        return message | {"role": "system"} if self.role == "developer" else message


class ChatBody(_Body):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    """Given to the template. The model's calls come back as text."""
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MAX_TOP_LOGPROBS)

    def translate(self) -> Conversation:
        tools = () if (self.model_extra or {}).get("tool_choice") == "none" else tuple(self.tools)
        if tools:
            _warn_once("Requests have tools. The model's calls to them come back as text.")
        options = self._options(None, self.top_logprobs if self.logprobs or self.top_logprobs else None)
        return Conversation(tuple(message.for_template() for message in self.messages), options, tools)


def _as_prompts(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


_Prompt = str | list[StrictInt]


class CompletionBody(_Body):
    prompt: Annotated[list[_Prompt], BeforeValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt])]
    """Text or token ids, or a list of either."""
    logprobs: int | None = Field(None, ge=0, le=_MAX_TOP_LOGPROBS)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def translate(self) -> RawPrompts:
        prompts = tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in self.prompt)
        return RawPrompts(prompts, self._options(16, self.logprobs))
