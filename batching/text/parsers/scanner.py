"""Lets a parser be straight-line code although its text arrives in pieces.

A parser is a coroutine that no event loop runs. It pauses wherever it needs more text, and whoever adds text resumes
it. What it finds therefore does not depend on how the text was split.
"""

import json
import re
import types
from collections.abc import Callable, Generator

Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")
_BETWEEN_STRINGS = re.compile(r"[\s\w:,.+-]*")
_UNESCAPED = re.compile(r'[^"\\]*')


class Broken(Exception):
    """The text is not what the parser needs."""


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


@types.coroutine
def _more() -> Generator[None, None, None]:
    yield


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.taken: list[str] = []
        self._text, self._at = "", 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, count: int) -> str:
        self.taken.append(text := self._text[self._at : self._at + count])
        self._at += len(text)
        return text

    async def peek(self) -> str:
        """The next character; none at the end."""
        while self._at == len(self._text) and not self.ended:
            await _more()
        return self._text[self._at : self._at + 1]

    async def sees(self, *marks: str, spaced: bool = True) -> int:
        """How many characters reach to the end of a mark that comes next; 0 if none does."""
        while True:
            start = self._at + (self._length(_SPACES) if spaced else 0)
            for mark in marks:
                if self._text.startswith(mark, start):
                    return start + len(mark) - self._at
            if self.ended or not self._may_begin(marks, start):
                return 0
            await _more()

    async def skip(self, *marks: str, spaced: bool = True) -> bool:
        return bool(self.take(await self.sees(*marks, spaced=spaced)))

    async def expect(self, *marks: str) -> None:
        if not await self.skip(*marks):
            raise Broken

    async def spaces(self) -> str:
        found = []
        while (await self.peek()).isspace():
            found.append(self.take(self._length(_SPACES)))
        return "".join(found)

    async def flow(self, sink: Sink, *marks: str, trimmed: bool = False) -> None:
        """Passes on the text before the first mark or the end. If `trimmed`, whitespace before those stays as well."""
        pattern = re.compile("|".join(map(re.escape, marks)) or "(?!)")
        longest = max(map(len, marks), default=0)
        while True:
            found = pattern.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            if not found and not self.ended:
                starts = range(max(self._at, end - longest), end)
                end = next((start for start in starts if self._may_begin(marks, start)), end)
            text = self._text[self._at : end]
            if text := self.take(len(text.rstrip() if trimmed else text)):
                sink(text)
            if found or self.ended:
                return
            await _more()

    async def until(self, *marks: str) -> str:
        pieces: list[str] = []
        await self.flow(pieces.append, *marks)
        return "".join(pieces)

    async def json(self, sink: Sink) -> None:
        """Passes on a JSON string, array or object. It follows only quotes and brackets, and checks no more."""
        await self.spaces()
        depth = 0
        while True:
            character = await self.peek()
            if character == '"':
                await self._string(sink)
            elif character in ("{", "[") or (depth and character in ("}", "]")):
                depth += 1 if character in "{[" else -1
                sink(self.take(1))
            elif depth and (length := self._length(_BETWEEN_STRINGS)):
                sink(self.take(length))
            else:
                raise Broken
            if not depth:
                return

    async def string(self) -> str:
        if not await self.sees('"'):
            raise Broken
        pieces: list[str] = []
        await self.json(pieces.append)
        try:
            return str(json.loads("".join(pieces)))
        except ValueError:
            raise Broken from None

    async def _string(self, sink: Sink) -> None:
        sink(self.take(1))
        while (character := await self.peek()) != '"':
            if not character:
                raise Broken
            if character == "\\":
                sink(self.take(1))
                await self.peek()
                sink(self.take(1))
            else:  # models write line breaks as they are, which JSON forbids
                sink(escaped(self.take(self._length(_UNESCAPED))))
        sink(self.take(1))

    def _length(self, pattern: re.Pattern[str]) -> int:
        found = pattern.match(self._text, self._at)
        return found.end() - self._at if found else 0

    def _may_begin(self, marks: tuple[str, ...], start: int) -> bool:
        return any(mark.startswith(self._text[start : start + len(mark)]) for mark in marks)
