"""A prompt that is ready for the engine, with how its replies are to be read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from batching.types.conversation import Part, Text
from batching.types.request import Image, ReasoningMarkers


class Reader:
    """Finds the parts of one reply in its text. This one finds only text."""

    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def close(self, tokens: Sequence[int]) -> list[Part]:
        """What it has held back. `tokens` are all that the model wrote."""
        return []


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: tuple[int, ...]
    shared_tokens: int = 0  # about how many come before the first user's words
    images: tuple[Image, ...] = ()
    unsplit: tuple[range, ...] = ()
    markers: tuple[str, ...] = ()  # stop strings that end the assistant's turn
    end_tokens: frozenset[int] = frozenset()  # besides the model's own
    grammar: str | None = None
    thinking: ReasoningMarkers | None = None
    read_specials: frozenset[str] = frozenset()  # special tokens that the reader is given as text
    reader: Callable[[], Reader] = Reader
