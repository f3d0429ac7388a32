"""Chooses the parsers for a chat template, by what it writes for a few small conversations."""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from batching.text.parsers.markers import (
    common_prefix,
    is_marker,
    leading_whitespace,
    markers_in,
    pieces,
    special_tokens_in,
    trailing_whitespace,
)
from batching.text.parsers.output_parser import ChatOutputParser
from batching.text.parsers.probe import ANSWER, REASONING, TOOL_NAMES, Probe, Render, schema_for
from batching.text.parsers.reasoning import (
    DEFAULT_REASONING_PARSER,
    HARMONY_REASONING_PARSER,
    KNOWN_REASONING_PARSERS,
    MISTRAL_REASONING_PARSER,
    ReasoningParser,
)
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.parsers.tool_calls.harmony import HarmonyToolParser
from batching.text.parsers.tool_calls.learned import LearnedToolParser
from batching.text.parsers.tool_calls.learning import SyntaxLearner
from batching.text.parsers.tool_calls.syntax import UnknownToolSyntax
from batching.types.conversation import ToolCall

# A syntax counts as learned only if these come back from what the template writes for them.
_TRIAL_ARGUMENTS = {"count": 3, "flag": True, "items": ["a", {"b": 1.5}], "text": "two words", "zip": "10115"}
_TAG_PAIR = re.compile(r"<([\w:|]*think[\w:|]*)>.*?</\1>", re.DOTALL)


def detect_reasoning_parser(render: Render, source: str, added_tokens: Collection[str]) -> ReasoningParser:
    """The markers that the template writes around earlier reasoning or, if it writes none, those that it mentions."""
    probe = Probe(render)
    if _is_harmony(probe):
        return replace(HARMONY_REASONING_PARSER, is_in_template=True)
    parser = _learn_reasoning(probe, added_tokens) or _mentioned_reasoning(source)
    if parser:
        return replace(parser, is_in_template=True)
    # A template that takes reasoning as part of the text need not mention it, but the vocabulary does.
    return MISTRAL_REASONING_PARSER if MISTRAL_REASONING_PARSER.opening in added_tokens else DEFAULT_REASONING_PARSER


def detect_tool_parser(
    render: Render, reasoning_parser: ReasoningParser, added_tokens: Collection[str]
) -> ToolParser | None:
    """None if the template writes no tool calls. Raises UnknownToolSyntax if it writes ones that cannot be read."""
    probe = Probe(render)
    if _is_harmony(probe):
        return HarmonyToolParser()
    learner = SyntaxLearner(probe, reasoning_parser)
    if not learner.writes_tool_calls():
        return None
    parser = LearnedToolParser(learner.learn(), added_tokens)
    if not _reads_back(parser, learner.reply(_TRIAL_ARGUMENTS)):
        raise UnknownToolSyntax("A tool call does not parse back to its arguments.")
    return parser


def detect_turn_markers(
    render: Render, reasoning_parser: ReasoningParser, added_tokens: Collection[str]
) -> frozenset[str]:
    """The markers between one turn and the next. Some syntaxes use them within a reply too, but no client may."""
    before_answer, _, after_answer = Probe(render).earlier_answer.partition(ANSWER)
    for marker in (reasoning_parser.opening, reasoning_parser.closing):  # of the empty reasoning that some write
        before_answer = before_answer.replace(marker, "")
    return frozenset(special_tokens_in([before_answer, after_answer], added_tokens))


def _is_harmony(probe: Probe) -> bool:
    return "".join(HarmonyToolParser.text_opening) in probe.earlier_answer


def _learn_reasoning(probe: Probe, added_tokens: Collection[str]) -> ReasoningParser | None:
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), REASONING)
    turn = probe.answer(**fields)
    if REASONING not in turn:  # some templates keep only the reasoning before a tool call
        turn = probe.tool_calls({"key": "-"}, 1, **fields)
    before, _, after = turn.partition(REASONING)
    after_pieces = pieces(after.lstrip())
    if not markers_in(before) or not after_pieces or not is_marker(after_pieces[0]):
        return None

    header = common_prefix(probe.header, before)
    opening = before.removeprefix(header)
    if header and is_marker(pieces(header)[-1]) and opening[:1].isalpha():  # as in <|open|>think<|sep|>
        opening = pieces(header)[-1] + opening
        header = before.removesuffix(opening)
        closing = "".join(after_pieces[:3])
    else:
        closing = after_pieces[0]
    if not opening.strip():  # the template writes it in every turn
        opening = before[before.rindex(markers_in(before)[-1]) :]
    if not markers_in(opening):
        return None

    rest = after.lstrip().removeprefix(closing)
    header_pieces = pieces(header)
    header_ends = ("".join(header_pieces[start:]) for start in range(len(header_pieces)))
    next_header = next((end for end in header_ends if markers_in(end) and rest.startswith(end)), "")
    return ReasoningParser(
        opening=opening.strip(),
        closing=closing,
        special_tokens=special_tokens_in([opening, closing, next_header], added_tokens),
        after_opening=trailing_whitespace(opening),
        before_closing=leading_whitespace(after),
        before_answer=leading_whitespace(rest),
        after_closing=next_header,
    )


def _mentioned_reasoning(source: str) -> ReasoningParser | None:
    for parser in KNOWN_REASONING_PARSERS:
        if parser.special_tokens[0] in source:
            return parser
    if match := _TAG_PAIR.search(source):
        opening, closing = f"<{match[1]}>", f"</{match[1]}>"
        return ReasoningParser(opening, closing, special_tokens=(opening, closing))
    return None


def _reads_back(tool_parser: ToolParser, reply: str) -> bool:
    tools = {TOOL_NAMES[0]: schema_for(_TRIAL_ARGUMENTS)}
    state = ParserState(
        ReplyStart.TURN, tools, tool_parser.new_tool_call_id, streams_tool_calls=False, parallel_tool_calls=True
    )
    parser = ChatOutputParser(DEFAULT_REASONING_PARSER, tool_parser, state)
    parts = parser.feed(reply) + parser.finish()
    return [json.loads(part.arguments) if isinstance(part, ToolCall) else part for part in parts] == [_TRIAL_ARGUMENTS]
