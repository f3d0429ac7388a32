"""Reads a training file of conversations, as JSON Lines or as a JSON array."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from batching.errors import InvalidRequest
from batching.finetune.chat_records import to_chat_body

CHUNK_BYTES = 1 << 20

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their BOMs
_REST_OF_LINE = re.compile(".*")
_END_OF_FILE = ""
_LONGEST_LITERAL = 16  # json reports a literal or an escape that is cut short at its start
_TOO_LARGE = object()


def bad_record(line: int, cause: object) -> InvalidRequest:
    return InvalidRequest(f"Line {line}: {cause}")


def read_chats(file: BinaryIO, max_characters: int) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yields the line on which each record starts, and the record as a chat request's body, or None if too large."""
    buffer = _TextBuffer(_decode(file), max_characters)
    for line, record in _parse_records(buffer):
        try:
            body = None if record is _TOO_LARGE else to_chat_body(record)
        except InvalidRequest as error:
            raise bad_record(line, error) from None
        yield line, body


def _decode(file: BinaryIO) -> Iterator[str]:
    """The file's text in chunks, in any encoding that json.loads takes."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    chunks = iter(partial(file.read, CHUNK_BYTES), b"")
    return codecs.iterdecode(chunks, encoding)


class _TextBuffer:
    """A _TextBuffer holds enough of a file's text for the next record, and knows the line on which that starts."""

    def __init__(self, chunks: Iterator[str], max_characters: int) -> None:
        self.max_characters = max_characters
        self.text = ""
        self.position = 0
        self.line = 1
        self.reaches_end = False  # of the file
        self.dropped_columns = 0  # of the text's first line, which are no longer in the buffer
        self._chunks = chunks
        self._fill()

    def advance_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        self._fill()

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Returns the character that follows what was skipped, or `_END_OF_FILE`."""
        while True:
            match = pattern.match(self.text, self.position)
            assert match
            self.advance_to(match.end())
            if not match[0]:
                return self.text[self.position : self.position + 1]

    def _fill(self) -> None:
        while not self.reaches_end and len(self.text) - self.position <= self.max_characters:
            self._drop_consumed_text()
            try:
                chunk = next(self._chunks, _END_OF_FILE)
            except UnicodeDecodeError as error:
                line = self.line + self.text.count("\n") + error.object.count(b"\n", 0, error.start)
                raise bad_record(line, "It is not UTF-8. Save the file as such.") from None
            self.text += chunk
            self.reaches_end = chunk == _END_OF_FILE

    def _drop_consumed_text(self) -> None:
        line_start = self.text.rfind("\n", 0, self.position) + 1
        if line_start:
            self.dropped_columns = 0
        self.dropped_columns += self.position - line_start
        self.text = self.text[self.position :]
        self.position = 0


def _parse_records(buffer: _TextBuffer) -> Iterator[tuple[int, Any]]:
    """json.load would hold the whole file, and cannot say where a record starts."""
    in_array = buffer.skip(_SEPARATORS) == "["
    if in_array:
        buffer.advance_to(buffer.position + 1)
    terminators = (_END_OF_FILE, "]") if in_array else (_END_OF_FILE,)
    while buffer.skip(_SEPARATORS) not in terminators:
        line = buffer.line
        yield line, _parse_record(buffer, in_array)
    if in_array:
        if buffer.skip(_SEPARATORS) == _END_OF_FILE:
            raise bad_record(buffer.line, "The file ends before its array's `]`.")
        buffer.advance_to(buffer.position + 1)
        if buffer.skip(_SEPARATORS) != _END_OF_FILE:
            raise bad_record(buffer.line, "The record is not valid JSON: it follows the array's `]`.")


def _parse_record(buffer: _TextBuffer, in_array: bool) -> Any:
    start = buffer.position
    try:
        record, end = json.JSONDecoder().raw_decode(buffer.text, start)
    except json.JSONDecodeError as error:
        ran_out_of_text = error.pos > len(buffer.text) - _LONGEST_LITERAL or error.msg.startswith("Unterminated string")
        if buffer.reaches_end or not ran_out_of_text:
            raise _syntax_error(buffer, error) from None
        if in_array or buffer.text.find("\n", start) >= 0:  # there is no telling where it ends
            problem = f"The record has over {buffer.max_characters:,} characters (--max-counted-size)."
            raise bad_record(buffer.line, problem) from None
        buffer.skip(_REST_OF_LINE)
        return _TOO_LARGE
    except (RecursionError, ValueError):
        raise bad_record(buffer.line, "The record is nested too deeply, or has too long a number.") from None
    buffer.advance_to(end)
    return _TOO_LARGE if end - start > buffer.max_characters else record


def _syntax_error(buffer: _TextBuffer, error: json.JSONDecodeError) -> InvalidRequest:
    line = buffer.line + buffer.text.count("\n", buffer.position, error.pos)
    column = error.colno
    if error.lineno == 1:
        column += buffer.dropped_columns
    return bad_record(buffer.line, f"The record is not valid JSON, at line {line}, column {column}: {error.msg}.")
