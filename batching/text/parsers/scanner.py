"""Lets a parser be straight-line code although its text arrives in pieces.

A parser is a coroutine that no event loop runs. It pauses wherever it needs more text, and whoever appends text resumes
it. What it finds therefore does not depend on how the text was split.

A marker is a fixed string of a model's output format, such as `<tool_call>`.
"""

import json
import re
import types
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import regex

from batching.text.parsers.markers import solid_pieces

Sink = Callable[[str], object]

_WHITESPACE = re.compile(r"\s*")
_JSON_BETWEEN_STRINGS = re.compile(r"[\s\w:,.+-]*")
_JSON_STRING_CHARACTERS = re.compile(r'[^"\\]*')
_NEVER_MATCHES = "(?!)"


class ParseError(Exception):
    """A ParseError says that the model's text does not follow the format that the parser expects."""


def json_escape(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def parse_json(text: str) -> Any:
    """Raises ParseError for all that a client's JSON parser would refuse, such as NaN, and for a repeated key."""
    try:
        return json.loads(text, parse_constant=_refuse_constant, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise ParseError from None


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    by_key = dict(members)
    if len(by_key) < len(members):
        raise ValueError("a key comes twice")
    return by_key


@types.coroutine
def _wait_for_text() -> Generator[None, None, None]:
    yield


class Scanner:
    """A Scanner is a cursor in a growing text. Its coroutines pause until enough text has come to give an answer."""

    def __init__(self) -> None:
        self.has_ended = False  # no more text will come
        self.is_cut_off = False  # it has ended, but not by the model's choice
        self.consumed: list[str] = []  # all that has been taken since its owner last cleared this
        self.offset = 0  # how many characters have been consumed in all
        self._text = ""
        self._position = 0
        self._lookaheads = 0

    def append(self, text: str) -> None:
        if not self._lookaheads:
            self._text = self._text[self._position :]
            self._position = 0
        self._text += text

    @contextmanager
    def lookahead(self) -> Iterator[None]:
        """What is consumed within it is put back at its end."""
        before = self._position, self.offset, self.consumed
        self.consumed = []
        self._lookaheads += 1
        try:
            yield
        finally:
            self._lookaheads -= 1
            self._position, self.offset, self.consumed = before

    def take(self, count: int) -> str:
        """Consumes up to `count` characters, without waiting."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self.offset += len(text)
        self.consumed.append(text)
        return text

    async def peek(self) -> str:
        """The next character, or an empty string at the end of the text."""
        while self._position == len(self._text) and not self.has_ended:
            await _wait_for_text()
        return self._text[self._position : self._position + 1]

    async def is_next(self, *markers: str) -> bool:
        """Whether one of the markers comes next, after any whitespace. Consumes nothing."""
        return await self._length_through(markers, skip_whitespace=True) > 0

    async def accept(self, *markers: str, skip_whitespace: bool = True) -> bool:
        """Consumes one of the markers if it comes next, and says whether it did."""
        length = await self._length_through(markers, skip_whitespace)
        self.take(length)
        return length > 0

    async def expect(self, *markers: str) -> None:
        """Consumes one of the markers, which must come next after any whitespace."""
        if not await self.accept(*markers):
            raise ParseError

    async def accept_longest_start(self, texts: Sequence[str]) -> None:
        """Consumes as many pieces of one of the texts as come next, with any whitespace between them."""
        candidates = [solid_pieces(text) for text in texts]
        while candidates := [pieces for pieces in candidates if pieces and await self.is_next(pieces[0])]:
            piece = candidates[0][0]
            await self.accept(piece)
            candidates = [pieces[1:] for pieces in candidates if pieces[0] == piece]

    async def peek_match(self, pattern: regex.Pattern[str]) -> regex.Match[str] | None:
        """The pattern's match at the cursor. The pattern must end in something that more text cannot prolong."""
        while True:
            match = pattern.match(self._text, self._position, partial=not self.has_ended)
            if match is None or not match.partial:
                return match
            await _wait_for_text()

    def take_through(self, match: regex.Match[str], group: int | str = 0) -> str:
        """Consumes what `peek_match` has just found, up to the end of a group."""
        return self.take(match.end(group) - match.start())

    async def expect_match(self, pattern: regex.Pattern[str]) -> regex.Match[str]:
        """Consumes the pattern's match, which must come next."""
        match = await self.peek_match(pattern)
        if not match:
            raise ParseError
        self.take_through(match)
        return match

    async def read_whitespace(self) -> str:
        pieces = []
        while (await self.peek()).isspace():
            pieces.append(self.take(self._match_length(_WHITESPACE)))
        return "".join(pieces)

    async def stream_until(self, sink: Sink, *markers: str, leave_whitespace: bool = False) -> None:
        """Passes the text to `sink` as it comes, up to the first marker or the end. The marker is not consumed.

        With `leave_whitespace`, neither is the whitespace just before it.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or _NEVER_MATCHES)
        longest = max(map(len, markers), default=0)
        while True:
            match = pattern.search(self._text, self._position)
            if match:
                end = match.start()
            elif self.has_ended:
                end = len(self._text)
            else:
                end = self._start_of_partial_marker(markers, longest)
            text = self._text[self._position : end]
            if leave_whitespace:
                text = text.rstrip()
            if text:
                sink(self.take(len(text)))
            if match or self.has_ended:
                return
            await _wait_for_text()

    async def read_until(self, *markers: str) -> str:
        """The text up to the first marker or the end. The marker is not consumed."""
        pieces: list[str] = []
        await self.stream_until(pieces.append, *markers)
        return "".join(pieces)

    async def stream_json(self, sink: Sink) -> None:
        """Passes one JSON string, array or object to `sink`. It follows quotes and brackets, and checks no more."""
        await self.read_whitespace()
        depth = 0
        while True:
            character = await self.peek()
            if character == '"':
                await self._stream_json_string(sink)
            elif character in ("{", "["):
                depth += 1
                sink(self.take(1))
            elif depth == 0:
                raise ParseError
            elif character in ("}", "]"):
                depth -= 1
                sink(self.take(1))
            elif length := self._match_length(_JSON_BETWEEN_STRINGS):
                sink(self.take(length))
            else:
                raise ParseError
            if depth == 0:
                return

    async def read_json_string(self) -> str:
        """The value of the JSON string that must come next."""
        if not await self.is_next('"'):
            raise ParseError
        pieces: list[str] = []
        await self.stream_json(pieces.append)
        return str(parse_json("".join(pieces)))

    async def _stream_json_string(self, sink: Sink) -> None:
        sink(self.take(1))
        while True:
            character = await self.peek()
            if not character:
                raise ParseError
            if character == '"':
                sink(self.take(1))
                return
            if character == "\\":
                sink(self.take(1))
                await self.peek()  # waits for the escaped character
                sink(self.take(1))
            else:
                literal = self.take(self._match_length(_JSON_STRING_CHARACTERS))
                sink(json_escape(literal))  # models write line breaks as they are, which JSON forbids

    async def _length_through(self, markers: tuple[str, ...], skip_whitespace: bool) -> int:
        """How many characters reach to the end of a marker that comes next, or 0 if none does."""
        while True:
            start = self._position
            if skip_whitespace:
                start += self._match_length(_WHITESPACE)
            for marker in markers:
                if self._text.startswith(marker, start):
                    return start + len(marker) - self._position
            if self.has_ended or not self._may_start_marker(markers, start):
                return 0
            await _wait_for_text()

    def _start_of_partial_marker(self, markers: tuple[str, ...], longest: int) -> int:
        """Where the tail begins that more text could turn into a marker. Without one, the text's length."""
        end = len(self._text)
        for start in range(max(self._position, end - longest), end):
            if self._may_start_marker(markers, start):
                return start
        return end

    def _may_start_marker(self, markers: tuple[str, ...], start: int) -> bool:
        return any(marker.startswith(self._text[start : start + len(marker)]) for marker in markers)

    def _match_length(self, pattern: re.Pattern[str]) -> int:
        match = pattern.match(self._text, self._position)
        return match.end() - self._position if match else 0
