"""The regexes by which the parser and the lazy grammar find a syntax's tool calls. They share them, and so agree."""

import regex

from batching.text.parsers.markers import GAP, NAME, any_of, pattern_of
from batching.text.parsers.tool_calls.json_call import json_head_pattern
from batching.text.parsers.tool_calls.syntax import JsonKeys, ToolSyntax

_AFTER_NAME = r"(?=[\s<{(])"
_LIST_OPENING = rf"(?:\[{GAP})?"


class CallPatterns:
    """CallPatterns match the parts of one syntax, after any whitespace.

    Where arguments are JSON, a tool call may also be a JSON object, or stand in a list of those, since models fall
    back on these forms whatever their template writes.
    """

    def __init__(self, syntax: ToolSyntax) -> None:
        opening = any_of(map(pattern_of, syntax.openings))
        separator = _separator(syntax)
        head = _head(syntax)

        # The lazy grammar needs a whole head. The parser takes a JSON object's keys in any order, from its brace on.
        heads = [] if syntax.json_keys else [head]
        starts = list(heads)
        if syntax.has_json_arguments:
            heads.insert(0, _LIST_OPENING + json_head_pattern(syntax.json_keys or JsonKeys()))
            starts.insert(0, _LIST_OPENING + r"\{")
        start = any_of(starts)
        before_head = [opening, rf"\A{GAP}{separator}"]
        if not syntax.opening.strip():
            before_head.append(r"\A")

        self.through_head = any_of(before_head) + GAP + any_of(heads)
        self.start = _compile(start)
        self.head = _compile(head)
        self.opening = _compile(f"(?P<opening>{opening}){GAP}{start}")
        self.separator = _compile(f"(?P<separator>{separator}){GAP}{start}")
        closings = [pattern_of(syntax.closing + syntax.optional_closing)] if syntax.closing.strip() else []
        self.closing = _compile(any_of(closings))


def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(rf"\s*+{pattern}")


def _separator(syntax: ToolSyntax) -> str:
    patterns = [] if syntax.separator is None else [pattern_of(syntax.separator)]
    if syntax.name_tag:
        patterns.append(pattern_of(syntax.name_tag))
    if syntax.json_keys:
        patterns.append("[,;]?")
    elif syntax.has_json_arguments:
        patterns.append(rf",(?={GAP}\{{)")
    return any_of(patterns)


def _head(syntax: ToolSyntax) -> str:
    head = syntax.head.strip()
    patterns = [pattern_of(head) + (_AFTER_NAME if head.endswith(NAME) else "")]
    patterns += [pattern_of(other) + (r"(?=\{)" if other == NAME else "") for other in syntax.other_heads]
    return any_of(patterns)
