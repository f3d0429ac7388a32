"""Handles the fixed texts of a learned syntax, which are compared piece by piece so that no marker is cut in two.

Such a text may have slots, where a tool call has its name or its id.
"""

import re
from collections.abc import Collection, Iterable
from itertools import takewhile

NAME = "‹name›"
ID = "‹id›"  # or the tool call's index

# Every repetition is bounded, since a pattern is tried anew whenever more text comes.
GAP = r"\s{0,64}+"
NAME_PATTERN = r"""[^\s<>\[\]{}()"']{1,256}?"""
ID_PATTERN = r"[A-Za-z0-9_-]{1,64}"

_MARKER = re.compile(r"<[^<>\s‹]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"{NAME}|{ID}|{_MARKER.pattern}|\w+|.", re.DOTALL)
_QUOTES = ('"', "'")


def pieces(text: str) -> list[str]:
    """The text as slots, markers, words and single characters."""
    return _PIECE.findall(text)


def solid_pieces(text: str) -> list[str]:
    """Its pieces without the whitespace, in which models are not exact."""
    return [piece for piece in pieces(text) if not piece.isspace()]


def is_marker(piece: str) -> bool:
    return bool(_MARKER.fullmatch(piece))


def markers_in(text: str) -> list[str]:
    return _MARKER.findall(text)


def special_tokens_in(texts: Iterable[str], added_tokens: Collection[str]) -> tuple[str, ...]:
    """All in these texts that may be a special token: the markers, and the vocabulary's tokens of any shape."""
    text = "\n".join(texts)
    tokens = sorted(token for token in added_tokens if len(token.strip()) > 1 and token in text)
    return tuple(dict.fromkeys([*markers_in(text), *tokens]))


def common_prefix(*texts: str) -> str:
    return "".join(_common_start([pieces(text) for text in texts]))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_common_start([pieces(text)[::-1] for text in texts])))


def _common_start(rows: list[list[str]]) -> list[str]:
    columns = zip(*rows, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def leading_whitespace(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_whitespace(text: str) -> str:
    return text[len(text.rstrip()) :]


def pattern_of(text: str) -> str:
    """A regex for the text with any whitespace between its pieces. Each slot for the name is the group `name`."""
    patterns: list[str] = []
    previous = ""
    for piece in solid_pieces(text):
        if piece == NAME:
            quote = "" if previous in _QUOTES else "[\"']?"  # which models add at times
            patterns.append(f"{quote}(?P<name>{NAME_PATTERN}){quote}")
        elif piece == ID and len(patterns) > 1 and (is_marker(previous) or previous == ":"):
            patterns[-1] = f"(?:{patterns[-1]}{GAP}{ID_PATTERN})?"  # models leave out the id with its label
        elif piece == ID:
            patterns.append(ID_PATTERN)
        else:
            patterns.append(re.escape(piece))
        previous = piece
    return GAP.join(patterns)


def any_of(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(patterns)) or '(?!)'})"
