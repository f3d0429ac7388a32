"""The description of a syntax for tool calls."""

from dataclasses import dataclass

from batching.text.parsers.markers import NAME
from batching.text.parsers.tool_calls.arguments.base import ArgumentForm
from batching.text.parsers.tool_calls.arguments.json_object import JsonArguments


class UnknownToolSyntax(Exception):
    """UnknownToolSyntax says that a chat template writes tool calls in a way that could not be learned."""


@dataclass(frozen=True, slots=True)
class JsonKeys:
    """JsonKeys are the keys of a tool call that is one JSON object."""

    name: str = "name"
    arguments: str = "arguments"
    others: tuple[str, ...] = ()  # such as an id's


@dataclass(frozen=True, slots=True)
class ToolSyntax:
    """A ToolSyntax holds the texts that a model writes around its tool calls. Two calls are written as

        opening  head arguments tail  separator  head arguments tail  closing

    The head has a slot for the tool's name, and the head and the tail may have one for an id.
    """

    opening: str  # if empty, a tool call can only begin a message
    head: str
    arguments: ArgumentForm
    tail: str
    separator: str | None  # None if a turn has only one tool call
    closing: str
    optional_closing: str = ""  # what may follow that, before the turn ends
    other_openings: tuple[str, ...] = ()  # such as the one that follows text
    name_tag: str = ""  # such as <function=, which models also write without the rest of the opening
    other_heads: tuple[str, ...] = ()
    has_short_ids: bool = False  # clients must get ids of nine letters or digits
    json_keys: JsonKeys | None = None  # if the head, the arguments and the tail are one JSON object
    text_opening: str = ""  # what comes before text for the user
    text_closings: tuple[str, ...] = ()  # each ends that text, and may open another message
    turn_end: str = ""  # what follows the last text
    end_tokens: tuple[str, ...] = ()  # after which the model waits for the tools' results

    @property
    def openings(self) -> list[str]:
        """All texts that open tool calls."""
        return [text for text in (self.opening, *self.other_openings, self.name_tag) if text.strip()]

    @property
    def has_json_arguments(self) -> bool:
        return isinstance(self.arguments, JsonArguments)


HERMES = ToolSyntax(
    opening="<tool_call>\n",
    head=f'{{"name": "{NAME}", "arguments": ',
    arguments=JsonArguments(),
    tail="}",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    json_keys=JsonKeys(),
)
