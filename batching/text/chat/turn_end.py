"""Finds the token with which a chat template ends the assistant's turn. A model's config files may not name it."""

from collections.abc import Container

from batching.text.chat.control_tokens import is_control_token
from batching.text.parsers import Render
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message

_QUESTION: Message = {"role": "user", "content": "(a question)"}
_ANSWER: Message = {"role": "assistant", "content": "(an answer)"}
_FOLLOW_UP: Message = {"role": "user", "content": "(a follow-up)"}


def find_turn_end(render: Render, source: str, tokenizer: Tokenizer, inner_markers: Container[str]) -> int | None:
    """None if no control token ends the turn. `inner_markers` are those that a reply goes on after."""

    def control_tokens(text: str) -> list[int]:
        added = tokenizer.added_tokens
        tokens = [token for token in tokenizer.encode(text) if token in added]
        return [token for token in tokens if is_control_token(added[token], source)]

    opening, _, ending = render([_QUESTION, _ANSWER], add_generation_prompt=False).partition(_ANSWER["content"])
    _, _, later = render([_QUESTION, _ANSWER, _FOLLOW_UP]).partition(_ANSWER["content"])
    between_turns = control_tokens(later.partition(_FOLLOW_UP["content"])[0])
    # Some templates open another turn even if they are not asked to.
    before_question, _, before_answer = opening.partition(_QUESTION["content"])
    closers = control_tokens(ending)
    if ending and before_answer and _opens_turn_unasked(render):
        opens_question = control_tokens(before_question.removeprefix(tokenizer.named_tokens.get("bos_token", "")))[:1]
        closers = [token for token in closers if token not in opens_question]

    # What ends only a whole text is second best. Without either, the turn ends where the user's begins.
    candidates = [token for token in closers if token in between_turns] or closers or between_turns[:1]
    candidates = [token for token in candidates if tokenizer.added_tokens[token].content not in inner_markers]
    return candidates[-1] if candidates else None


def _opens_turn_unasked(render: Render) -> bool:
    return render([_QUESTION], add_generation_prompt=False) == render([_QUESTION])
