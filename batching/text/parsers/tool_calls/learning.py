"""Derives a ToolSyntax from what a chat template writes for tool calls whose names and values are known."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batching.text.parsers.markers import ID, NAME, common_suffix, is_marker, markers_in, pieces, solid_pieces
from batching.text.parsers.probe import ANSWER, TOOL_CALL_IDS, TOOL_NAMES, Probe
from batching.text.parsers.reasoning import ReasoningParser
from batching.text.parsers.scanner import ParseError, parse_json
from batching.text.parsers.tool_calls.arguments import ARGUMENT_FORMS
from batching.text.parsers.tool_calls.arguments.base import SAMPLE, VALUES, ArgumentForm, LearnedArguments
from batching.text.parsers.tool_calls.arguments.json_object import JsonArguments
from batching.text.parsers.tool_calls.habits import with_habits
from batching.text.parsers.tool_calls.syntax import JsonKeys, ToolSyntax, UnknownToolSyntax

_ARGUMENTS = "‹arguments›"
_SLOT = re.compile(f"{NAME}|{ID}")
_INDEX = re.compile(r'(?<=[":_])[012](?![\w>|:])')


class SyntaxLearner:
    """A SyntaxLearner compares the turns that one chat template writes: with text, with one tool call and with two."""

    def __init__(self, probe: Probe, reasoning_parser: ReasoningParser) -> None:
        self._probe = probe
        self._reasoning = reasoning_parser
        before_answer, _, self._after_answer = probe.answer().partition(ANSWER)
        text_opening = self._without_reasoning(probe.without_prompt(before_answer))
        self._text_opening = text_opening.lstrip("\n") if text_opening.strip() else ""
        self._sample_text = ""  # how the template writes SAMPLE, once its form is known

    def writes_tool_calls(self) -> bool:
        return VALUES[0] in self._probe.tool_calls(SAMPLE)

    def reply(self, arguments: Mapping[str, Any], count: int = 1, **fields: Any) -> str:
        """What the model writes after its reasoning, without the token that ends its turn."""
        return self._split_end(self._turn(arguments, count, **fields))[0]

    def learn(self) -> ToolSyntax:
        """Raises UnknownToolSyntax."""
        form, (before, after) = self._learn_arguments()
        if NAME not in before:
            raise UnknownToolSyntax("A tool call has no name before its arguments.")
        syntax = _cut_one_call(before, form, after)
        syntax = self._with_separator(syntax)
        syntax = self._with_text(syntax)
        return with_habits(self._with_end_tokens(syntax))

    def _turn(self, arguments: Mapping[str, Any], count: int = 1, **fields: Any) -> str:
        turn = self._probe.tool_calls(arguments, count, **fields)
        return self._without_reasoning(self._probe.without_prompt(turn))

    def _without_reasoning(self, text: str) -> str:
        """Templates write empty reasoning, or a part of it."""
        reasoning = self._reasoning
        before, closing, after = text.partition(reasoning.closing)
        if closing and reasoning.opening.endswith(before.strip()):
            return after.removeprefix(reasoning.after_closing)
        return text.lstrip().removeprefix(reasoning.opening) if text.lstrip().startswith(reasoning.opening) else text

    def _split_end(self, turn: str) -> tuple[str, str]:
        """The turn without its end, and the token that ends it if that may not be the one after text."""
        shared_end = common_suffix(turn, self._after_answer)
        last_piece = "".join(pieces(turn.rstrip())[-1:])
        wraps_text = bool(markers_in(self._text_opening))
        ends_otherwise = bool(self._after_answer.strip()) and not shared_end.strip()
        if is_marker(last_piece) and (wraps_text or ends_otherwise) and not self._closes_each_call(last_piece):
            return turn.rstrip().removesuffix(last_piece), last_piece
        turn = turn.removesuffix(shared_end)
        # Some templates end only an earlier answer, and some write an empty turn after a tool call.
        for end_token in markers_in(self._probe.earlier_answer.partition(ANSWER)[2])[:1]:
            end = turn.find(end_token, max(map(turn.rfind, TOOL_NAMES)))
            if end > 0:
                return turn[:end], ""
        return turn, ""

    def _closes_each_call(self, marker: str) -> bool:
        after_first_name = self._turn(SAMPLE, count=2).partition(TOOL_NAMES[0])[2]
        between_calls, second_name, _ = after_first_name.partition(TOOL_NAMES[1])
        return bool(second_name) and marker in between_calls

    def _learn_arguments(self) -> tuple[ArgumentForm, list[str]]:
        """The form of the arguments, and the texts before and after them."""
        for form in ARGUMENT_FORMS:
            learned: LearnedArguments | None = form.learn(self.reply)
            if learned:
                self._sample_text = learned.sample_text
                around = self._around_arguments(self.reply(SAMPLE))
                if len(around) == 2:
                    return learned.form, around
        raise UnknownToolSyntax("A tool call's arguments are in no known form.")

    def _around_arguments(self, reply: str) -> list[str]:
        """The texts around each tool call's arguments, with slots for what changes from one call to the next."""
        text = reply.replace(self._sample_text, _ARGUMENTS)
        text = re.sub("|".join(TOOL_NAMES), NAME, text)
        text = re.sub("|".join(TOOL_CALL_IDS), ID, text)
        return _INDEX.sub(ID, text).split(_ARGUMENTS)

    def _with_separator(self, syntax: ToolSyntax) -> ToolSyntax:
        around = self._around_arguments(self.reply(SAMPLE, count=2))
        if len(around) != 3 or not around[1].endswith(syntax.head):
            return syntax
        separator = around[1].removesuffix(syntax.head).removeprefix(syntax.tail)
        syntax = replace(syntax, separator=separator)
        closing = around[2].removeprefix(syntax.tail)
        if closing != syntax.closing and closing.startswith(syntax.closing):  # R1 closes only a list of several
            return replace(syntax, optional_closing=closing.removeprefix(syntax.closing))
        if separator.strip().startswith(syntax.closing.strip()):  # each tool call is closed, and the next opened anew
            return _with_opening(syntax, separator.strip().removeprefix(syntax.closing.strip()))
        return syntax

    def _with_text(self, syntax: ToolSyntax) -> ToolSyntax:
        """Adds what comes around text, and between text and a tool call."""
        opening = syntax.opening.lstrip("\n").removeprefix(self._text_opening)
        next_header = self._reasoning.after_closing
        if next_header:  # the template may have written a message for the empty text
            opening = opening.rpartition(next_header)[2]
        syntax = replace(syntax, opening=opening, text_opening=self._text_opening, turn_end=self._after_answer)

        before_arguments = self._around_arguments(self.reply(SAMPLE, content=ANSWER))[0]
        after_text = before_arguments.partition(ANSWER)[2]
        if after_text.endswith(syntax.head):
            syntax = _with_opening(syntax, after_text.removesuffix(syntax.head))

        # GigaChat 3 opens a tool call with the marker that ends text, so that marker is no end token.
        ends_text_to_call = any(marker in opening for marker in markers_in(self._after_answer))
        if not markers_in(self._text_opening) and not ends_text_to_call:
            return syntax
        closings = [self._after_answer.strip()]
        if next_header:
            closings.append(self._reasoning.closing + next_header)
        return replace(syntax, text_closings=tuple(filter(None, closings)))

    def _with_end_tokens(self, syntax: ToolSyntax) -> ToolSyntax:
        turn = self._turn(SAMPLE)
        reply, end_token = self._split_end(turn)
        ending = solid_pieces(turn.removeprefix(reply))
        is_before_end_token = len(ending) == 2 and all(map(is_marker, ending))  # as in <|end|></s>
        if not end_token and ending and (is_before_end_token or syntax.text_closings):
            syntax = replace(syntax, optional_closing=f"\n{ending[0]}")
        if not ending:  # the model then stops with the marker that opens the result
            end_token = "".join(filter(is_marker, solid_pieces(self._probe.after_tool_call(SAMPLE))[:1]))
        return replace(syntax, end_tokens=(end_token,)) if end_token else syntax


def _cut_one_call(before: str, form: ArgumentForm, after: str) -> ToolSyntax:
    """The syntax of a lone tool call, from the texts before and after its arguments."""
    head_start = before.rfind("{")
    tail_end = after.find("}") + 1
    if isinstance(form, JsonArguments) and head_start >= 0 and not _SLOT.search(before[:head_start]):
        head, tail = before[head_start:], after[:tail_end]
        if keys := _json_keys(f'{head}"{_ARGUMENTS}"{tail}'):
            return ToolSyntax(before[:head_start], head, form, tail, None, after[tail_end:], json_keys=keys)

    opening = _SLOT.split(before)[0]
    syntax = ToolSyntax(opening, before.removeprefix(opening), form, "", None, after)
    name_tag = re.search(r"<[^<>]+$", opening.lstrip()[1:])  # unless it is the whole opening
    return replace(syntax, name_tag=name_tag[0]) if name_tag else syntax


def _json_keys(text: str) -> JsonKeys | None:
    try:
        members = parse_json(text)
    except ParseError:
        return None
    keys = {value: key for key, value in members.items() if isinstance(value, str)}
    if NAME not in keys or _ARGUMENTS not in keys:
        return None
    name, arguments = keys[NAME], keys[_ARGUMENTS]
    return JsonKeys(name, arguments, tuple(key for key in members if key not in (name, arguments)))


def _with_opening(syntax: ToolSyntax, opening: str) -> ToolSyntax:
    known = [each.strip() for each in ("", *syntax.openings)]
    if opening.strip() in known:
        return syntax
    return replace(syntax, other_openings=(*syntax.other_openings, opening.lstrip()))
