"""Remembers the tokens of recent replies, so that a follow-up finds its whole history in the prefix cache.

A client sends a reply back as text, and tokenizing that need not give the tokens that the model sampled.
"""

import codecs
import re
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from batching.text.chat.control_tokens import ControlTokenGuard, RenderedChat
from batching.text.parsers.state import ReplyStart
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Part, ToolCall
from batching.types.model import ModelKey

MAX_REPLIES = 4096
MAX_TOKENS = 1 << 22  # prompts included
_CHARACTERS_PER_TOKEN = 8  # a text with more than that counts by its characters
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^\s"]+', re.DOTALL)  # a string, or what stands outside of one

Parse = Callable[[str, ReplyStart], list[Part]]  # reads a whole reply


class ReplyScope(NamedTuple):
    """A ReplyScope holds the replies that may shape a prompt. Those of another tenant or cache salt must not."""

    model: ModelKey
    cache_scope: bytes


@dataclass(frozen=True, slots=True)
class _Turn:
    """A _Turn is a prompt with one reply to it."""

    scope: ReplyScope
    chat: RenderedChat  # the prompt's text
    reply_start: ReplyStart
    prompt_tokens: Sequence[int]
    reply_tokens: Sequence[int]

    @property
    def size_tokens(self) -> int:
        prompt_size = max(len(self.prompt_tokens), len(self.chat.text) // _CHARACTERS_PER_TOKEN)
        return prompt_size + len(self.reply_tokens)


@dataclass(frozen=True, slots=True)
class _Match:
    """A _Match says how much of a turn's reply a later chat repeats."""

    turn: _Turn
    token_count: int = 0
    text_end: int = 0  # where those tokens end in the later chat


class ReplyTokenCache:
    """A ReplyTokenCache keeps the latest turns. Only the event loop changes it, and worker threads search a copy."""

    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque()  # newest first
        self._size_tokens = 0

    def recorder(
        self, scope: ReplyScope, chat: RenderedChat, reply_start: ReplyStart, prompt_tokens: Sequence[int]
    ) -> Callable[[Sequence[int]], None]:
        """A function to call with the tokens of each reply to this prompt."""
        packed_prompt = array("I", prompt_tokens)

        def record(reply_tokens: Sequence[int]) -> None:
            turn = _Turn(scope, chat, reply_start, packed_prompt, array("I", reply_tokens))
            self._turns.appendleft(turn)
            self._size_tokens += turn.size_tokens
            while self._size_tokens > MAX_TOKENS or len(self._turns) > MAX_REPLIES:
                self._size_tokens -= self._turns.pop().size_tokens

        return record

    def encode_follow_up(
        self, scope: ReplyScope, chat: RenderedChat, guard: ControlTokenGuard, parse: Parse
    ) -> tuple[int, ...] | None:
        """The chat's tokens if it goes on from a remembered reply, and otherwise None."""
        turns = [turn for turn in self._turns.copy() if chat.starts_with(turn.chat) and turn.scope == scope]
        turns.sort(key=lambda turn: len(turn.chat.text), reverse=True)  # the longest has all earlier turns in it
        for _, same_prompt in groupby(turns, key=lambda turn: turn.chat):
            # Several replies to one prompt may match a little, as when all open with the same marker.
            matches = [_match_reply(turn, chat, guard.tokenizer, parse) for turn in same_prompt]
            best = max(matches, key=lambda match: match.text_end)
            if best.token_count == 0:
                continue
            reply_tokens = best.turn.reply_tokens[: best.token_count]
            rest = _encode_after(reply_tokens[-1], chat, best.text_end, guard)
            if rest is not None:
                return (*best.turn.prompt_tokens, *reply_tokens, *rest)
        return None


def _match_reply(turn: _Turn, chat: RenderedChat, tokenizer: Tokenizer, parse: Parse) -> _Match:
    exact = _match_exactly(turn, chat, tokenizer)
    if exact.token_count >= len(turn.reply_tokens) - 1:
        return exact
    return _match_but_for_layout(turn, chat, tokenizer, parse) or exact


def _match_but_for_layout(turn: _Turn, chat: RenderedChat, tokenizer: Tokenizer, parse: Parse) -> _Match | None:
    """A template lays out reasoning and tool calls in its own way, and the model may have put other whitespace."""
    *body_tokens, end_token = turn.reply_tokens
    if end_token not in tokenizer.special_tokens:
        return None
    end_marker = tokenizer.special_tokens[end_token]
    start = len(turn.chat.text)
    end = chat.text.find(end_marker, start)
    if end < 0 or any(start <= offset <= end for offset in chat.quoted_offsets):
        return None
    written = b"".join(map(tokenizer.piece, body_tokens)).decode(errors="replace")
    rendered = chat.text[start:end]
    if "".join(written.split()) != "".join(rendered.split()):
        return None
    # Whitespace within a text or an argument is no layout: there, the client has edited the reply.
    if _meaning(parse(written, turn.reply_start)) != _meaning(parse(rendered, turn.reply_start)):
        return None
    return _Match(turn, len(turn.reply_tokens), end + len(end_marker))


def _meaning(parts: Sequence[Part]) -> list[object]:
    """What a client gets of these parts, without the ids of tool calls, which are random."""
    return [(part.name, _without_layout(part.arguments)) if isinstance(part, ToolCall) else part for part in parts]


def _without_layout(arguments: str) -> str:
    return "".join(_JSON_TOKEN.findall(arguments))


def _match_exactly(turn: _Turn, chat: RenderedChat, tokenizer: Tokenizer) -> _Match:
    """Follows the reply's tokens through the chat's text. None of them match if the client has edited the reply."""
    text = chat.text
    reply = turn.reply_tokens
    special_tokens = tokenizer.special_tokens
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # as the client got the reply
    token_count = 0
    text_end = offset = len(turn.chat.text)
    for count, token in enumerate(reply, 1):
        piece = decoder.decode(tokenizer.piece(token))
        # A client that quotes the reply's end token must not get the real one.
        is_quoted_end = count == len(reply) and token in special_tokens and offset in chat.quoted_offsets
        if is_quoted_end or not text.startswith(piece, offset):
            break
        offset += len(piece)
        partial_character, _ = decoder.getstate()
        if not partial_character:
            token_count = count
            text_end = offset
    if token_count == 0:
        return _Match(turn)

    # A reply that was not edited may still differ at its end: templates write end tokens of their own, and clients
    # never see what follows a stop string.
    ends_turn = text_end == len(text) or text.startswith(tuple(special_tokens.values()), text_end)
    is_whole = token_count >= len(reply) - 1 and not text[text_end : text_end + 1].isalnum()
    ends_with_special_token = reply[token_count - 1] in special_tokens
    if ends_turn or is_whole or ends_with_special_token:
        return _Match(turn, token_count, text_end)
    return _Match(turn)


def _encode_after(last_token: int, chat: RenderedChat, start: int, guard: ControlTokenGuard) -> tuple[int, ...] | None:
    """The tokens of the text from `start` on, or None if the tokenizer would put a space before them."""
    tokenizer = guard.tokenizer
    if special_token := tokenizer.special_tokens.get(last_token):
        # With that token in front, the text is not at a start, where some tokenizers add a space.
        return guard.encode(chat.tail(start, prefix=special_token))[1:]
    rest = chat.tail(start)
    tokens = guard.encode(rest)
    if tokens and not rest.text.encode().startswith(tokenizer.piece(tokens[0])):
        return None
    return tokens
