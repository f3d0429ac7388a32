"""Finds the histories that a chat template refuses or loses text of, and the rewrites that get them through.

Each quirk has a few probe conversations. A rewrite is chosen only if the template shows more of them in full with it
than without. The quirks go from simple to complex, and a rewrite runs before those that were chosen earlier, so it may
leave behind whatever they mend.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from batching.text.chat import generic_tools, history, text_before_calls
from batching.text.chat.history import Rewrite
from batching.text.parsers import Render
from batching.text.parsers.reasoning import ReasoningParser
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.template import TemplateRefusal
from batching.types.conversation import Message, Tool

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}, "required": ["key"]}
PROBE_TOOL: Tool = {"type": "function", "function": {"name": "probe_tool", "description": "-", "parameters": _SCHEMA}}


@dataclass(frozen=True, slots=True)
class Rewriter:
    """A Rewriter turns any conversation into one that a certain chat template takes."""

    rewrites: tuple[Rewrite, ...] = ()

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        rewritten = history.link_tool_results(messages)
        for rewrite in self.rewrites:
            rewritten = rewrite(rewritten)
        return history.alias_reasoning(rewritten)

    def after(self, *rewrites: Rewrite) -> Self:
        """The rewriter that runs these first."""
        return replace(self, rewrites=(*rewrites, *self.rewrites))


class _Quirk(NamedTuple):
    """A _Quirk is a kind of history that some templates cannot take."""

    probes: list[str]  # as `_Probe` reads them
    remedies: list[list[Rewrite]]  # alternatives, the mildest first


_ROUND_TRIPS = ["user call tool", "user call tool assistant user call tool"]
_FIELD_QUIRKS = [
    _Quirk(["user assistant user"], [[history.add_empty_reasoning]]),
    _Quirk(
        _ROUND_TRIPS,
        [
            [history.shorten_ids],
            [history.serialize_arguments],
            [history.null_empty_text_of_tool_calls],
            [history.serialize_arguments, history.null_empty_text_of_tool_calls],
            [history.serialize_arguments, history.shorten_ids],
        ],
    ),
    _Quirk(["user reasoning+assistant+call tool"], [[history.move_text_into_reasoning]]),
]
_ROLE_QUIRKS = [
    _Quirk(["user assistant+empty user", "user+empty", "system+empty user"], [[history.fill_empty_messages]]),
    _Quirk(["user user", "user assistant user user"], [[history.merge_user_messages]]),
    _Quirk(["system user", "system user assistant user", "system user assistant"], [[history.fold_system_prompt]]),
    _Quirk(["system system user"], [[history.merge_system_messages]]),
    _Quirk(["user assistant system user", "system user system"], [[history.fold_late_system_messages]]),
    _Quirk(["user assistant assistant user"], [[history.separate_assistant_messages]]),
]


def _tool_quirks(tool_parser: ToolParser) -> list[_Quirk]:
    write_tool_calls = partial(generic_tools.write_tool_calls, tool_parser)
    remedies_for_text: list[list[Rewrite]] = [[history.split_text_from_past_tool_calls]]
    opens_with_marker = tool_parser.write_tool_call("name", {}).lstrip().startswith(tool_parser.openings)
    if opens_with_marker and not tool_parser.text_markers:  # then a tool call may follow plain text
        remedies_for_text.append([partial(text_before_calls.hide, tool_parser)])
    return [
        _Quirk(_ROUND_TRIPS, [[generic_tools.write_results], [write_tool_calls, generic_tools.write_results]]),
        _Quirk(["user call tool user"], [[history.merge_into_results]]),
        _Quirk(["user call+call tool tool"], [[history.split_parallel_tool_calls]]),
        _Quirk(
            ["user assistant+call tool assistant+call+call tool tool", "user assistant+call tool assistant user"],
            [*remedies_for_text, [history.split_text_from_tool_calls]],
        ),
        _Quirk(
            ["user call user", "user call assistant user", "user call call tool", "user call+call tool user"],
            [[history.close_unanswered_tool_calls]],
        ),
        _Quirk(["user call"], [[history.close_final_tool_calls]]),
        _Quirk(
            ["user tool", "user assistant tool assistant", "user call user tool", "user call tool tool"],
            [[generic_tools.write_stray_results]],
        ),
        _Quirk(["assistant user", "system assistant user", "system call tool", "system"], [[history.open_with_user]]),
    ]


class _Probe:
    """A _Probe is a small conversation in which no two texts are alike.

    Its outline has a word for each message: the role, or `call` for an assistant without text. `+call`, `+empty` and
    `reasoning+` change a message.
    """

    def __init__(self, outline: str) -> None:
        self.messages: list[Message] = []
        # Each must be shown in its order. There are two, as results may stand between parallel tool calls.
        self._texts: list[str] = []
        self._texts_and_arguments: list[str] = []
        self._count = 0
        for word in outline.split():
            self._add_message(word.split("+"))

    def is_shown_in(self, prompt: str) -> bool:
        has_python_dict = "{'key': '(" in prompt  # the template printed arguments that it took to be a string
        is_complete = _has_in_order(prompt, self._texts) and _has_in_order(prompt, self._texts_and_arguments)
        return bool(prompt) and is_complete and not has_python_dict

    def _add_message(self, parts: list[str]) -> None:
        role = next((part for part in parts if part in ("system", "user", "tool")), "assistant")
        message: Message = {"role": role, "content": ""}
        for part in parts:
            self._count += 1
            text = f"(probe {self._count})"
            if part == "empty" or (part == role and "empty" in parts):
                continue
            if part == "call":
                function = {"name": PROBE_TOOL["function"]["name"], "arguments": {"key": text}}
                message.setdefault("tool_calls", []).append({"type": "function", "function": function})
            else:
                message["reasoning_content" if part == "reasoning" else "content"] = text
                self._texts.append(text)
            if part != "tool":
                self._texts_and_arguments.append(text)
        self.messages.append(message)


def _has_in_order(prompt: str, texts: Iterable[str]) -> bool:
    offset = 0
    for text in texts:
        offset = prompt.find(text, offset)
        if offset < 0:
            return False
    return True


@dataclass(frozen=True, slots=True)
class QuirkFinder:
    """A QuirkFinder probes one chat template, with tools or without: some templates treat the two differently."""

    render: Render
    tools: Sequence[Tool]

    def field_rewriter(self) -> Rewriter:
        """Changes only the form of the messages' fields. It needs no parser, so parsers are learned through it."""
        return self._mend(Rewriter(), _FIELD_QUIRKS)

    def rewriter(self, fields: Rewriter, tool_parser: ToolParser) -> Rewriter:
        rewriter = self._mend(fields, _ROLE_QUIRKS)
        # A late system message may also change how the prompt opens, which would cost the whole prefix cache.
        if self._opening(rewriter, "user assistant system user") != self._opening(rewriter, "user assistant user"):
            rewriter = rewriter.after(history.fold_late_system_messages)
        return self._mend(rewriter, _tool_quirks(tool_parser))

    def with_reasoning_in_text(self, rewriter: Rewriter, parser: ReasoningParser) -> Rewriter:
        """For a template that has no field for reasoning, but keeps what the model wrote. Others stay as they are."""
        thinking = replace(self, render=partial(self.render, enable_thinking=True, thinking=True))
        if thinking._count_shown(rewriter, ["user reasoning+assistant", "user reasoning+call tool"]):
            return rewriter
        move = partial(history.move_reasoning_into_text, parser.opening + parser.after_opening, parser.forced_closing)
        return self._mend(rewriter, [_Quirk(["user reasoning+assistant user"], [[move]])])

    def _mend(self, rewriter: Rewriter, quirks: Sequence[_Quirk]) -> Rewriter:
        for quirk in quirks:
            count_shown = partial(self._count_shown, outlines=quirk.probes)
            if count_shown(rewriter) < len(quirk.probes):
                candidates = [rewriter, *(rewriter.after(*remedy) for remedy in quirk.remedies)]
                rewriter = max(candidates, key=count_shown)  # the first of equals
        return rewriter

    def _count_shown(self, rewriter: Rewriter, outlines: Sequence[str]) -> int:
        probes = map(_Probe, outlines)
        return sum(probe.is_shown_in(self._prompt(rewriter, probe)) for probe in probes)

    def _opening(self, rewriter: Rewriter, outline: str) -> str:
        probe = _Probe(outline)
        return self._prompt(rewriter, probe).partition(probe.messages[0]["content"])[0]

    def _prompt(self, rewriter: Rewriter, probe: _Probe) -> str:
        try:
            return text_before_calls.reveal(self.render(rewriter(probe.messages), self.tools))
        except TemplateRefusal:
            return ""


def plainest_rewriter(fields: Rewriter, tool_parser: ToolParser) -> Rewriter:
    """Leaves only text, with the user and the assistant in turn. It is for a refusal that no probe foresaw."""
    return fields.after(
        history.open_with_user,
        partial(generic_tools.write_tool_calls, tool_parser),
        generic_tools.write_results,
        history.separate_assistant_messages,
        history.fold_late_system_messages,
        history.fold_system_prompt,
        history.merge_user_messages,
        history.fill_empty_messages,
    )
