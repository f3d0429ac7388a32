"""Translates values that are nearly JSON to JSON, piece by piece: Python's literals, and objects with bare keys."""

import re
from contextlib import suppress
from typing import Any

import regex

from batching.text.parsers.markers import GAP
from batching.text.parsers.scanner import ParseError, Scanner, Sink, json_escape, parse_json

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = r"(?:-?\d[\d.eE+-]{0,400}|[Tt]rue|[Ff]alse|null|None)"
_WORD = re.compile(_SCALAR)
_ESCAPE = regex.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^xuU])")
_BRACKETS = {"{": "}", "[": "]"}


class LiteralReader:
    """A LiteralReader reads JSON, and Python's strings and constants in it.

    With a `raw_quote`, it also reads bare keys, and strings between two such quotes, in which nothing is escaped.
    """

    def __init__(self, raw_quote: str = "") -> None:
        self._raw_quote = raw_quote
        # A key may hold colons itself, so it ends at the first one that a value follows.
        value = rf"""(?:{re.escape(raw_quote)}|["'{{\[]|{_SCALAR}{GAP}[,}}])"""
        self._bare_key = regex.compile(rf"""(?P<key>[^,{{}}<"'][^,{{}}<]{{0,255}}?){GAP}:(?={GAP}{value})""")

    async def stream(self, scanner: Scanner, sink: Sink) -> None:
        """Passes one value to `sink`. It follows quotes and brackets, and checks little more."""
        closers: list[str] = []
        previous = ""
        while True:
            await scanner.read_whitespace()
            character = await scanner.peek()
            awaits_key = closers[-1:] == ["}"] and previous in ("{", ",")
            if character in _BRACKETS and not awaits_key:
                closers.append(_BRACKETS[character])
                sink(scanner.take(1))
            elif closers and character == closers[-1]:
                closers.pop()
                sink(scanner.take(1))
            elif closers and character in (",", ":"):
                sink(scanner.take(1) + " ")
            elif character in ('"', "'"):
                await _stream_quoted(scanner, sink)
            elif self._raw_quote and await scanner.accept(self._raw_quote):
                await self._stream_raw(scanner, sink)
            elif self._raw_quote and awaits_key:
                key = await scanner.expect_match(self._bare_key)
                sink(f'"{json_escape(key["key"])}": ')
                character = ":"
            else:
                word = (await scanner.read_until(*" \t\r\n,:)]}<")).strip()
                follows_value = previous not in ("", "{", "[", ",", ":")  # [1 2] must not become [12]
                if follows_value or not _WORD.fullmatch(word):
                    raise ParseError
                sink(PYTHON_CONSTANTS.get(word, word))
            if not closers:
                return
            previous = character

    def parse(self, text: str) -> Any:
        """The value that a whole text stands for. Raises ParseError."""
        scanner = Scanner()
        scanner.append(text.strip())
        scanner.has_ended = True
        translated: list[str] = []
        with suppress(StopIteration):  # it never waits, as its text has ended
            self.stream(scanner, translated.append).send(None)
        if scanner.take(1):
            raise ParseError
        return parse_json("".join(translated))

    async def _stream_raw(self, scanner: Scanner, sink: Sink) -> None:
        sink('"')
        await scanner.stream_until(lambda text: sink(json_escape(text)), self._raw_quote)
        await scanner.expect(self._raw_quote)
        sink('"')


async def _stream_quoted(scanner: Scanner, sink: Sink) -> None:
    quote = scanner.take(1)
    sink('"')
    while True:
        await scanner.stream_until(lambda text: sink(json_escape(text)), quote, "\\")
        if await scanner.accept(quote, skip_whitespace=False):
            sink('"')
            return
        escape = await scanner.expect_match(_ESCAPE)
        sink(_translate_escape(escape[0]))


def _translate_escape(escape: str) -> str:
    kind = escape[1]
    if kind in '"\\/bfnrtu':
        return escape
    if kind in "xU":
        return json_escape(chr(int(escape[2:], 16)))
    if kind == "'":
        return kind
    if kind in "01234567av\n":  # Python gives these a meaning that the model may not have had in mind
        raise ParseError
    return json_escape(escape)
