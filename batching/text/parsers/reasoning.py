"""The reasoning parsers, one for each way in which models delimit their reasoning, and the levels of effort."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from batching.text.chat.history import join_contents
from batching.text.parsers.state import ParserState, ReplyStart
from batching.types.conversation import Message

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

    @property
    def signature(self) -> str:
        """The token by which a chat template or a vocabulary is known to use this format."""
        return self.special_tokens[0]

    @property
    def forced_closing(self) -> str:
        """The text with which the chat template closes reasoning. `after_closing` follows it."""
        return self.before_closing + self.closing + self.before_answer

    async def parse(self, state: ParserState) -> None:
        """Consumes the reasoning, if the reply starts with any."""
        if state.start is ReplyStart.IN_TEXT:
            return
        if state.start is ReplyStart.TURN and not await state.is_next(self.opening):
            return
        if state.start is not ReplyStart.IN_REASONING:
            await state.accept(self.opening)
            await state.read_whitespace()
        await state.stream_until(state.emit_reasoning, self.closing, leave_whitespace=True)
        await state.accept(self.closing)
        await state.read_whitespace()

    def ends_in_reasoning(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)

    def adapt_messages(self, messages: Sequence[Message]) -> list[Message]:
        """The conversation with its earlier reasoning wherever this format's chat templates look for it."""
        return [self._adapt_message(message) for message in messages]

    def _adapt_message(self, message: Message) -> Message:
        reasoning = message.get("reasoning_content")
        if not reasoning:
            return message
        if self.history_in_content:
            content = join_contents(self.opening + reasoning + self.closing, message["content"], "")
            return message | {"content": content, "reasoning_content": ""}
        return message | {"reasoning": reasoning, "thinking": reasoning}


_HARMONY = ReasoningParser(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    special_tokens=("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
    after_closing="<|start|>assistant",
)
_GEMMA4 = ReasoningParser(
    opening="<|channel>thought",
    closing="<channel|>",
    special_tokens=("<|channel>", "<channel|>"),
    after_opening="\n",
)
_MISTRAL = ReasoningParser(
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
# A chat template gets the first whose signature it contains.
REASONING_PARSERS = (_HARMONY, _GEMMA4, _MISTRAL, DEFAULT_REASONING_PARSER)


def nearest_effort(effort: str, supported: Sequence[str]) -> str | None:
    """The supported level that is nearest to `effort`, or the higher of two. Only `none` becomes `none`."""
    if effort not in EFFORTS:
        return None

    def distance(level: str) -> int:
        return abs(EFFORTS.index(level) - EFFORTS.index(effort))

    highest_first = [level for level in reversed(supported) if level != "none" or effort == "none"]
    return min(highest_first, key=distance, default=None)
