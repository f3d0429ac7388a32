"""What every API dialect asks of `text`, and the events that it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from batching.settings import Sampling
from batching.types.request import FinishReason

# As chat templates take it. `role` is system, user, assistant or tool. `content` is a string or, if there are images,
# a list of {"type": "text", "text"} and {"type": "image", "url"}. An assistant's may have `reasoning_content`, and
# `tool_calls` of {"id", "type", "function": {"name", "arguments"}} with an object for arguments. A tool's has
# `tool_call_id` and perhaps `name`.
Message = dict[str, Any]
Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
JsonSchema = dict[str, Any]
RawPrompt = str | tuple[int, ...]  # text or token ids, which no chat template is applied to


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """An OutputFormat is what a structured output must fit. Any JSON object is the schema {"type": "object"}."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    spec: Any
    field: str  # of the client's request, for errors


@dataclass(frozen=True, slots=True)
class Options:
    """Options say how to generate, for a conversation and for raw prompts alike."""

    model: str | None
    sampling: Sampling  # only the fields that it sets count
    max_tokens: int | None = None
    is_unlimited: bool = False  # without `max_tokens`, the model's own default for it does not apply either
    seed: int | None = None
    n: int = 1
    ignore_eos: bool = False
    top_logprobs: int | None = None
    scores_every_token: bool = False  # a chat's logprobs then cover more than its content: every token of the reply
    format: OutputFormat | None = None
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    skip_special_tokens: bool = True
    ban_end_tokens: bool = False
    banned_strings: tuple[str, ...] = ()
    banned_tokens: frozenset[int] = frozenset()
    allowed_tokens: frozenset[int] = frozenset()  # if any, no other may come
    prompt_logprobs: int | None = None
    best_of: int | None = None
    beam_search: bool = False
    length_penalty: float = 1.0
    priority: int = 0  # above 0 is background work
    cache_salt: str = ""

    @property
    def sequences_per_prompt(self) -> int:
        """How many replies are sampled, or how many beams are kept, to give `n` choices."""
        return self.best_of or self.n


@dataclass(frozen=True, slots=True)
class Conversation:
    """A Conversation asks for the assistant's next message, in the same form whichever dialect it came in."""

    messages: tuple[Message, ...]
    options: Options
    tools: tuple[Tool, ...] = ()  # the prompt shows them all, so that narrowing the choice keeps the prefix cache
    allowed_tools: frozenset[str] | None = None  # if given, only tools of these names may be called
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # with `required`
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = (
        None  # none, or a level that the template may not know; `on` takes the template's own
    )
    reasoning_budget: int | None = None  # in tokens
    continue_final_message: bool = False  # the last message, an assistant's
    streams_tool_calls: bool = False  # a long tool call may come in pieces
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    context: tuple[int, ...] = ()  # the tokens of earlier turns, which go in front of the rendered prompt

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """Those that the reply may call."""
        if self.tool_choice == "none":
            return ()
        if self.allowed_tools is None:
            return self.tools
        return tuple(tool for tool in self.tools if tool["function"]["name"] in self.allowed_tools)

    @property
    def has_images(self) -> bool:
        for message in self.messages:
            content = message.get("content")
            if isinstance(content, list) and any(part["type"] == "image" for part in content):
                return True
        return False


@dataclass(frozen=True, slots=True)
class RawPrompts:
    """RawPrompts ask for a completion of each prompt as it is."""

    prompts: tuple[RawPrompt, ...]
    options: Options
    suffix: str = ""  # with one, the model fills in the middle
    echo: bool = False
    adds_bos: bool = True
    truncate_prompt_tokens: int = 0  # each prompt's last so many; 0 is all, and -1 as many as leave room for the reply


@dataclass(slots=True)
class Usage:
    """A Usage counts the tokens of the whole request so far, over all its choices."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A TokenLogprob is a token with its logprob at one position."""

    token: int
    piece: bytes  # a token may hold part of a character
    logprob: float  # NaN for a prompt's first token


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A ScoredToken is a token of a reply or a prompt, with its logprob and the likeliest alternatives."""

    chosen: TokenLogprob
    top: tuple[TokenLogprob, ...]
    offset: int  # in characters of the reply
    rank: int = 0  # among all tokens, from 1


@dataclass(slots=True)
class Text:
    """A Text is a piece of what the model says to the user."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A Reasoning is a piece of the model's reasoning, without its markers."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A ToolCall is a whole tool call or, with `streams_tool_calls`, a piece of one.

    The pieces of one follow each other, and their `arguments` join to a JSON object, unless the model broke it off:
    then its whole text follows as Text, and the choice finishes with `length`.
    """

    index: int
    id: str
    name: str
    arguments: str


Part = Text | Reasoning | ToolCall


@dataclass(slots=True)
class ChoiceDelta:
    """A ChoiceDelta is the event that carries one choice's new output."""

    choice: int
    parts: tuple[Part, ...]
    usage: Usage
    tokens: tuple[int, ...] = ()  # since the choice's last event
    logprobs: tuple[ScoredToken, ...] = ()
    # These two come with a choice's first event.
    prompt: tuple[int, ...] = ()
    prompt_logprobs: tuple[ScoredToken, ...] = ()


@dataclass(frozen=True, slots=True)
class Finish:
    """A Finish is a choice's last event."""

    choice: int
    reason: FinishReason | Literal["tool_calls"]
    usage: Usage
    prompt: tuple[int, ...] = ()
    stop_string: str | None = None


Event = ChoiceDelta | Finish
