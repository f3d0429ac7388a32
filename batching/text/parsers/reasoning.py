"""The reasoning parser, the markers that chat templates do not always show, and the levels of effort."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


@dataclass(frozen=True, slots=True)
class ReasoningParser:
    """A ReasoningParser reads the reasoning at the start of a reply, which stands between two markers."""

    opening: str
    closing: str
    special_tokens: tuple[str, ...]  # those that its markers may consist of
    after_opening: str = ""  # what chat templates write before the reasoning itself
    before_closing: str = ""  # the whitespace that they write after it
    before_answer: str = ""  # and the whitespace before the answer
    after_closing: str = ""  # what opens the next turn, if the reasoning is a turn of its own
    history_in_content: bool = False  # its chat templates take earlier reasoning as part of the message's text
    is_in_template: bool = False  # the chat template writes or mentions its markers

    @property
    def forced_closing(self) -> str:
        """The text with which the chat template closes reasoning, up to where the answer begins."""
        return self.before_closing + self.closing + self.after_closing + self.before_answer

    async def parse(self, state: ParserState, tool_parser: ToolParser) -> None:
        """Consumes the reasoning, if the reply starts with any. Tool calls that end the reply end the reasoning too."""
        if state.start is ReplyStart.IN_TEXT:
            return
        if state.start is ReplyStart.TURN and not await state.is_next(self.opening):
            return
        if state.start is not ReplyStart.IN_REASONING:
            await state.accept(self.opening)
            await state.read_whitespace()
        await self._stream_reasoning(state, tool_parser)
        state.end_reasoning()
        if await state.accept(self.closing):
            await state.accept(self.after_closing, skip_whitespace=False)
        await state.read_whitespace()

    async def _stream_reasoning(self, state: ParserState, tool_parser: ToolParser) -> None:
        openings = tool_parser.opening_starts if state.tools else ()
        while True:
            await state.stream_until(state.emit_reasoning, self.closing, *openings, leave_whitespace=True)
            if await state.is_next(self.closing) or not await state.is_next(*openings):
                return
            is_quoted = await state.is_in_code()
            with state.lookahead():
                whitespace = await state.read_whitespace()
                is_final = not is_quoted and await _ends_with_tool_calls(state, tool_parser)
                drafted, closing, _ = "".join(state.consumed).partition(self.closing)
            if is_final and not closing:
                return
            # A tool call that the model only drafts is reasoning.
            state.emit_reasoning(state.take(max(len(drafted.rstrip()), len(whitespace) + 1)))

    def ends_in_reasoning(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)


async def _ends_with_tool_calls(state: ParserState, tool_parser: ToolParser) -> bool:
    """Consumes tool calls, and says whether the model ended its reply with them."""
    while await state.rehearse(tool_parser.parse_tool_calls):
        await state.read_whitespace()
        if not await state.peek():
            return not state.is_cut_off
    return False


HARMONY_REASONING_PARSER = ReasoningParser(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    special_tokens=("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
    after_closing="<|start|>assistant",
)
MISTRAL_REASONING_PARSER = ReasoningParser(
    opening="[THINK]",
    closing="[/THINK]",
    special_tokens=("[THINK]", "[/THINK]"),
    history_in_content=True,
)
DEFAULT_REASONING_PARSER = ReasoningParser(
    opening="<think>",
    closing="</think>",
    special_tokens=("<think>", "</think>"),
    after_opening="\n",
    before_closing="\n",
    before_answer="\n",
)
_GEMMA4 = ReasoningParser(
    opening="<|channel>thought",
    closing="<channel|>",
    special_tokens=("<|channel>", "<channel|>"),
    after_opening="\n",
)
_APERTUS = ReasoningParser(
    opening="<|inner_prefix|>",
    closing="<|inner_suffix|>",
    special_tokens=("<|inner_prefix|>", "<|inner_suffix|>"),
)
# A chat template that writes no earlier reasoning gets the first whose first token it mentions.
KNOWN_REASONING_PARSERS = (_GEMMA4, MISTRAL_REASONING_PARSER, DEFAULT_REASONING_PARSER, _APERTUS)


def nearest_effort(effort: str, supported: Sequence[str]) -> str | None:
    """The supported level that is nearest to `effort`, or the higher of two. Only `none` becomes `none`."""
    if effort not in EFFORTS:
        return None

    def distance(level: str) -> int:
        return abs(EFFORTS.index(level) - EFFORTS.index(effort))

    highest_first = [level for level in reversed(supported) if level != "none" or effort == "none"]
    return min(highest_first, key=distance, default=None)
