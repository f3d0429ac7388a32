"""Remembers the tokens of recent replies, so that a follow-up holds those and not others with the same text."""

import codecs
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from batching.text.chat.control_tokens import ChatText, ControlTokens
from batching.text.tokenizer import Tokenizer
from batching.types.model import ModelKey

MAX_REPLIES = 4096
MAX_TOKENS = 1 << 22  # prompts included
_CHARACTERS_A_TOKEN = 8  # a text with more than that counts by its characters

Source = tuple[ModelKey, bytes]  # with the cache's scope, since another's replies must not shape a prompt


@dataclass(frozen=True, slots=True)
class _Turn:
    source: Source
    chat: ChatText  # of the prompt
    prompt: Sequence[int]
    reply: Sequence[int]

    @property
    def size(self) -> int:
        return max(len(self.prompt), len(self.chat.text) // _CHARACTERS_A_TOKEN) + len(self.reply)


class Transcripts:
    """Only the event loop changes it. Worker threads search a copy."""

    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque()  # newest first
        self._tokens = 0

    def recorder(self, source: Source, chat: ChatText, prompt: Sequence[int]) -> Callable[[Sequence[int]], None]:
        """For the tokens of each reply to this prompt."""
        packed = array("I", prompt)

        def record(reply: Sequence[int]) -> None:
            self._turns.appendleft(_Turn(source, chat, packed, array("I", reply)))
            self._tokens += self._turns[0].size
            while self._tokens > MAX_TOKENS or len(self._turns) > MAX_REPLIES:
                self._tokens -= self._turns.pop().size

        return record

    def encode(self, source: Source, chat: ChatText, controls: ControlTokens) -> tuple[int, ...] | None:
        """The text's tokens, if it goes on from a remembered reply. The latest turn has all earlier ones in it."""
        turns = [turn for turn in self._turns.copy() if chat.starts_with(turn.chat) and turn.source == source]
        for _, siblings in groupby(sorted(turns, key=lambda turn: -len(turn.chat.text)), lambda turn: turn.chat):
            # Replies to one prompt may all open with the same mark.
            matches = ((*_shared(each, chat, controls.tokenizer), each) for each in siblings)
            count, end, turn = max(matches, key=itemgetter(1))
            rest = _encode_after(turn.reply[count - 1], chat, end, controls) if count else None
            if rest is not None:
                return (*turn.prompt, *turn.reply[:count], *rest)
        return None


def _shared(turn: _Turn, chat: ChatText, tokenizer: Tokenizer) -> tuple[int, int]:
    """How many of the reply's tokens the text goes on with, and where they end; none if the text was edited."""
    text = chat.text
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # as the client got it
    count = 0
    end = read = len(turn.chat.text)
    for place, token in enumerate(turn.reply, 1):
        piece = decoder.decode(tokenizer.piece(token))
        is_quoted_end = place == len(turn.reply) and token in tokenizer.special_tokens and read in chat.quotes
        if is_quoted_end or not text.startswith(piece, read):
            break
        read += len(piece)
        if not decoder.getstate()[0]:  # it holds no part of a character
            count, end = place, read
    if not count:
        return 0, 0
    # Templates write end tokens of their own, and clients never see what follows a stop string.
    ends_turn = text.startswith(tuple(tokenizer.special_tokens.values()), end) or end == len(text)
    is_whole = count >= len(turn.reply) - 1 and not text[end : end + 1].isalnum()
    return (count, end) if ends_turn or is_whole or turn.reply[count - 1] in tokenizer.special_tokens else (0, 0)


def _encode_after(token: int, chat: ChatText, start: int, controls: ControlTokens) -> tuple[int, ...] | None:
    """Some tokenizers put a space before a text of its own. None if that cannot be avoided."""
    tokenizer = controls.tokenizer
    if special := tokenizer.special_tokens.get(token):
        return controls.encode(chat.after(start, special))[1:]
    rest = chat.after(start)
    tokens = controls.encode(rest)
    return tokens if not tokens or rest.text.encode().startswith(tokenizer.piece(tokens[0])) else None
