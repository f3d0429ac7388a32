"""Follows Markdown's code through a streamed text, since a tool call inside code is only quoted."""

import re

_PIECE = re.compile(r"[`~\n]|[^`~\n]+")
_SHORTEST_FENCE = 3


class CodeTracker:
    """A CodeTracker says whether the text so far ends in fenced or inline code, however that text was split.

    A stray backtick must not hide a real tool call, so inline code ends with its line. Only code that starts like
    markup goes on to the end of its paragraph.
    """

    def __init__(self) -> None:
        self._delimiter = ""  # the run of backticks or tildes that opened the code
        self._is_first_line = False  # of the code
        self._spans_lines = False
        self._run = ""  # the backticks or tildes at the end of the text, which may yet grow
        self._is_line_blank = True  # up to that run

    @property
    def is_in_code(self) -> bool:
        """Whether a marker that came next would stand in code."""
        return bool(self._delimiter_after_run("<"))

    def feed(self, text: str) -> None:
        for piece in _PIECE.findall(text):
            if self._run and piece != self._run[0]:
                self._end_run(piece[0])
            if piece in ("`", "~"):
                self._run += piece
            elif piece == "\n":
                self._end_line()
            elif not piece.isspace():
                self._is_line_blank = False

    def _end_run(self, next_character: str) -> None:
        delimiter = self._delimiter_after_run(next_character)
        if delimiter and not self._delimiter:
            self._is_first_line = True
            self._spans_lines = next_character in "<[{"
        self._delimiter = delimiter
        self._run = ""
        self._is_line_blank = False

    def _delimiter_after_run(self, next_character: str) -> str:
        run, delimiter = self._run, self._delimiter
        if not delimiter:
            opens = run.startswith("`") or (len(run) >= _SHORTEST_FENCE and self._is_line_blank)
            return run if opens else ""
        if len(delimiter) < _SHORTEST_FENCE:
            return "" if run == delimiter else delimiter
        is_at_edge = self._is_first_line or self._is_line_blank or next_character == "\n"
        closes = run.startswith(delimiter) and is_at_edge and not next_character.isalnum()
        return "" if closes else delimiter

    def _end_line(self) -> None:
        is_inline = len(self._delimiter) < _SHORTEST_FENCE
        if is_inline and (self._is_line_blank or not self._spans_lines):
            self._delimiter = ""
        self._is_first_line = False
        self._is_line_blank = True
