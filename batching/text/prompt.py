"""The record that a chat and a raw completion both become."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from batching.text.parsers.output_parser import OutputParser
from batching.types.request import Image, LazyGrammar, ReasoningMarkers


@dataclass(frozen=True, slots=True)
class Prompt:
    """A Prompt is the tokens that the engine gets, with how its replies are to be constrained, ended and parsed."""

    tokens: tuple[int, ...]
    shared_tokens: int = 0  # about how many come before the first user's words
    images: tuple[Image, ...] = ()
    bidirectional_spans: tuple[
        range, ...
    ] = ()  # positions whose tokens attend to each other, so a prefill must not split them
    stop_strings: tuple[str, ...] = ()  # those that end the assistant's turn
    end_tokens: frozenset[int] = frozenset()  # besides the model's own
    grammar: str | None = None
    lazy_grammar: LazyGrammar | None = None
    banned_tokens: frozenset[int] = frozenset()  # besides the client's
    reasoning: ReasoningMarkers | None = None
    parsed_special_tokens: frozenset[str] = frozenset()  # the detokenizer keeps these, for the parser
    new_parser: Callable[[], OutputParser] = OutputParser  # each reply has its own
    record_reply: Callable[[Sequence[int]], None] | None = None  # gets all tokens of each reply that has ended
