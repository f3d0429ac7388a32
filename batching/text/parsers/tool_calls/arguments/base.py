"""What every form of arguments offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batching.text.grammars.builder import GrammarBuilder
from batching.text.parsers.state import ParserState
from batching.types.conversation import JsonSchema

KEYS = ("probekeyone", "probekeytwo")
VALUES = ("probevalueone", "probevaluetwo")
SAMPLE = dict(zip(KEYS, VALUES, strict=True))

WriteReply = Callable[[Mapping[str, Any]], str]  # what a chat template writes for one tool call with these arguments


class LearnedArguments(NamedTuple):
    """LearnedArguments are a form, with the text that the chat template wrote in it for SAMPLE."""

    form: "ArgumentForm"
    sample_text: str


class ArgumentForm(ABC):
    """An ArgumentForm is one way to write a tool call's arguments, from their first character through their last."""

    @classmethod
    @abstractmethod
    def learn(cls, write_reply: WriteReply) -> LearnedArguments | None:
        """None if the chat template writes arguments in another form."""

    @property
    def texts(self) -> tuple[str, ...]:
        """Its fixed texts that may hold special tokens."""
        return ()

    @abstractmethod
    async def parse(self, state: ParserState, schema: JsonSchema) -> None:
        """Consumes the arguments, and adds them to the state as JSON."""

    @abstractmethod
    def write(self, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, schema: JsonSchema) -> str: ...
