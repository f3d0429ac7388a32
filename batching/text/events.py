"""What every dialect asks for, and the events that it gets back."""

from dataclasses import dataclass
from typing import Any

from batching.records import FinishReason
from batching.settings import Sampling

Message = dict[str, Any]  # as chat templates take it: `role`, `content` as a string, and so on


@dataclass(frozen=True, slots=True)
class Options:
    model: str | None
    sampling: Sampling  # only the fields that it sets count
    max_tokens: int | None = None
    seed: int | None = None
    n: int = 1
    ignore_eos: bool = False
    top_logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    options: Options
    tools: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class RawPrompts:
    prompts: tuple[str | tuple[int, ...], ...]
    options: Options


@dataclass(frozen=True, slots=True)
class Usage:
    """Of the whole request, so far."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Candidate:
    piece: bytes  # a token may hold part of a character
    logprob: float


@dataclass(frozen=True, slots=True)
class ScoredToken:
    chosen: Candidate
    top: tuple[Candidate, ...]
    offset: int  # in characters of the reply


@dataclass(frozen=True, slots=True)
class Text:
    choice: int
    text: str
    logprobs: tuple[ScoredToken, ...]
    usage: Usage


@dataclass(frozen=True, slots=True)
class Finish:
    choice: int
    reason: FinishReason
    usage: Usage


Event = Text | Finish
