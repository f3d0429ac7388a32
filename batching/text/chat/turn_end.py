"""Finds the token with which a chat template ends the assistant's turn. A model's config files may not name it."""

from itertools import takewhile

from batching.text.chat.control_tokens import is_control_token
from batching.text.chat.quirks import PROBE_TOOL
from batching.text.parsers import Render
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message

_QUESTION: Message = {"role": "user", "content": "(a question)"}
_ANSWER: Message = {"role": "assistant", "content": "(an answer)"}
_FOLLOW_UP: Message = {"role": "user", "content": "(a follow-up)"}
_REASONING, _ARGUMENT = "(a thought)", "(an argument)"
_FUNCTION = {"name": PROBE_TOOL["function"]["name"], "arguments": {"key": _ARGUMENT}}


def find_turn_end(render: Render, source: str, tokenizer: Tokenizer) -> int | None:
    """None if no control token does only that."""

    def control_tokens(text: str) -> list[int]:
        added = tokenizer.added_tokens
        tokens = [token for token in tokenizer.encode(text) if token in added]
        return [token for token in tokens if is_control_token(added[token], source)]

    answer = _ANSWER["content"]
    whole = render([_QUESTION, _ANSWER], add_generation_prompt=False)
    closers = control_tokens(whole.partition(answer)[2])
    opens_turn_unasked = render([_QUESTION], add_generation_prompt=False) == render([_QUESTION])
    if opens_turn_unasked:
        first_turn = whole.partition(_QUESTION["content"])[0].removeprefix(tokenizer.named_tokens.get("bos_token", ""))
        opener = control_tokens(first_turn)[:1]
        closers = list(takewhile(lambda token: token not in opener, closers))

    # What ends only a whole text is second best. Without either, the turn ends where the user's begins.
    between_turns = control_tokens(_between(render([_QUESTION, _ANSWER, _FOLLOW_UP]), answer, _FOLLOW_UP["content"]))
    candidates = [token for token in closers if token in between_turns] or closers or between_turns[:1]

    # A reply must go on after its reasoning, and after the text before a tool call.
    inner_tokens = control_tokens(_text_within_turns(render))
    return next((token for token in reversed(candidates) if token not in inner_tokens), None)


def _text_within_turns(render: Render) -> str:
    """What the template writes between the parts of one message of the assistant's."""
    answer = _ANSWER["content"]
    reasoning: Message = {"reasoning_content": _REASONING}
    tool_calls: Message = {"tool_calls": [{"type": "function", "function": _FUNCTION}]}
    pieces = []
    for fields, first, second in [
        (reasoning, _REASONING, answer),
        (reasoning | tool_calls | {"content": ""}, _REASONING, _ARGUMENT),
        (tool_calls, answer, _ARGUMENT),
    ]:
        text = render([_QUESTION, _ANSWER | fields], [PROBE_TOOL], add_generation_prompt=False, enable_thinking=True)
        pieces.append(_between(text, first, second))
    return "".join(pieces)


def _between(text: str, first: str, second: str) -> str:
    """Empty unless the text has both, in that order."""
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
