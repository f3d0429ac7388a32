"""The tags around each argument, in the syntaxes that have some, and how they are learned."""

from dataclasses import dataclass

from batching.text.grammars.flatten import json_type
from batching.text.parsers.markers import (
    common_prefix,
    is_marker,
    leading_whitespace,
    pieces,
    solid_pieces,
    trailing_whitespace,
)
from batching.text.parsers.tool_calls.arguments.base import KEYS, SAMPLE, VALUES, WriteReply

CDATA_OPENING = "<![CDATA["
CDATA_CLOSING = "]]>"
_OTHER_VALUES = (7, 7.5, True, None, [7], {"a": 7})


@dataclass(frozen=True, slots=True)
class Tags:
    """Tags are the texts around arguments. Two of them are written as

    key_opening KEY value_opening VALUE value_closing  key_opening KEY value_opening VALUE value_closing  end
    """

    key_opening: str
    value_openings: tuple[tuple[str, str], ...]  # by JSON type, since some syntaxes name the type there
    value_closing: str
    end: str
    has_cdata: bool = False  # a string with markup is wrapped, as in XML

    def value_opening(self, type_name: str) -> str:
        openings = dict(self.value_openings)
        return openings.get(type_name, openings["string"])

    @property
    def names_types(self) -> bool:
        return self.value_opening("string") != self.value_opening("integer")

    @property
    def before_value(self) -> str:
        """The whitespace there that is no part of a string."""
        return trailing_whitespace(self.value_opening("string"))

    @property
    def after_value(self) -> str:
        return leading_whitespace(self.value_closing)


def learn_tags(write_reply: WriteReply) -> tuple[Tags, str] | None:
    """The tags, and the text of SAMPLE in them. None if the chat template has no such tags."""
    reply = rest = write_reply(SAMPLE)
    gaps = []
    for word in (KEYS[0], VALUES[0], KEYS[1], VALUES[1]):
        gap, _, rest = rest.partition(word)
        gaps.append(gap)
    before, string_opening, between, second_opening = gaps
    value_closing = common_prefix(between, rest)
    key_opening = between.removeprefix(value_closing)
    after_last_value = rest.removeprefix(value_closing)
    end = leading_whitespace(after_last_value) + _first_tag(after_last_value.lstrip())

    is_regular = string_opening == second_opening and before.endswith(key_opening.lstrip())
    if not is_regular or not all(text.strip() for text in (key_opening, string_opening, value_closing, end)):
        return None

    value_openings = [("string", string_opening)]
    last_piece = solid_pieces(string_opening)[-1]
    for value in _OTHER_VALUES:
        after_key = write_reply({KEYS[0]: value}).partition(KEYS[0])[2].partition(value_closing.strip())[0]
        if opening := "".join(after_key.rpartition(last_piece)[:2]):
            value_openings.append((json_type(value), opening + trailing_whitespace(string_opening)))
    has_cdata = CDATA_OPENING in write_reply({KEYS[0]: "<&\n"})

    start = len(before) - len(key_opening.lstrip())
    stop = len(reply) - len(after_last_value) + len(end)
    return Tags(key_opening, tuple(value_openings), value_closing, end, has_cdata), reply[start:stop]


def _first_tag(text: str) -> str:
    """A marker at the text's start, or a word between two, as in <|close|>call<|sep|>."""
    first, word, last = [*pieces(text), "", "", ""][:3]
    if not is_marker(first):
        return ""
    return first + word + last if word.isalpha() and is_marker(last) else first
