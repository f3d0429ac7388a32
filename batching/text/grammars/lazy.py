"""The lazy grammar of `tool_choice: "auto"`, which takes over for the arguments of each tool call.

A tool call's head is its text up to where the arguments begin. Outside a tool call the reply is only searched for one,
so it gets no mask, and the search may lag a step behind.
A small grammar is compiled when its tool is first called.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import regex
from llguidance import LLMatcher

from batching.text.grammars.builder import GrammarBuilder
from batching.text.grammars.compiled import Grammar, GrammarTokenizer
from batching.text.parsers.markdown import CodeTracker

log = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 512
_MAX_DEFERRED_CHARACTERS = 1 << 15  # a longer grammar would hold up the device thread while it is compiled
# Where a grammar has only one text to offer, llguidance would also choose the tokens that spell it.
_KEEP_MODELS_TOKENS = '%llguidance {"no_forcing": true}\n'


def arguments_source(builder: GrammarBuilder, arguments: str) -> str:
    """The text of the grammar that follows a head. Its last token may reach past the arguments.

    A long one is compiled at once, and raises InvalidRequest if that fails.
    """
    start = f"{builder.add_rule(arguments)} /(?s:.+)/?"
    source = builder.source(start, _KEEP_MODELS_TOKENS)
    return source if len(source) <= _MAX_DEFERRED_CHARACTERS else builder.compile(start, "tools", _KEEP_MODELS_TOKENS)


def landmark_pattern(head: str, reasoning_opening: str, reasoning_closing: str) -> "regex.Pattern[bytes]":
    """Finds a tool call's head, or a marker of reasoning."""
    opening = rf"\A\s*(?P<opens_reasoning>{regex.escape(reasoning_opening)})"
    closing = f"(?P<closes_reasoning>{regex.escape(reasoning_closing)})"
    return regex.compile(f"{opening}|{closing}|(?:{head})".encode())


@dataclass(frozen=True, slots=True, eq=False)
class ToolCallGrammars:
    """ToolCallGrammars are the LazyGrammar of one prompt: how a tool call is found, and what must follow its head."""

    landmarks: "regex.Pattern[bytes]"
    sources: Mapping[bytes, str]  # by the tool's name
    tokenizer: GrammarTokenizer
    text_tokens: int  # a bit for each added token, such as <div>, that llguidance would not take as text
    starts_in_reasoning: bool

    def new_matcher(self) -> "ToolCallMatcher":
        return ToolCallMatcher(self)


class ToolCallMatcher:
    """A ToolCallMatcher is the LazyMatcher of one reply. If a grammar fails, it lets the tool call go on freely."""

    def __init__(self, grammars: ToolCallGrammars) -> None:
        self._grammars = grammars
        self._tokenizer = grammars.tokenizer
        self._is_reasoning = grammars.starts_in_reasoning
        self._code = CodeTracker()
        self._arguments: LLMatcher | None = None  # while it is in a tool call
        self._previous = b""  # the byte before `_pending`; none after the reasoning or a tool call, where \A matches
        self._pending = b""  # the end of the text, if that may become a landmark

    @property
    def is_in_tool_call(self) -> bool:
        return self._arguments is not None

    @property
    def needs_tokens(self) -> bool:
        """Text is full of "<" and "</", and no vocabulary has the whole rest of a head as one token."""
        harmless_bytes = 2 if self._previous else 1  # a head that needs no opening can be as short as ", f("
        return self.is_in_tool_call or len(self._pending) > harmless_bytes

    def fork(self) -> "ToolCallMatcher":
        fork = copy.copy(self)
        fork._code = copy.copy(self._code)
        fork._arguments = self._arguments.deep_copy() if self._arguments else None
        return fork

    def advance(self, token: int) -> None:
        if self._arguments:
            self._advance_arguments(self._arguments, token)
        else:
            self._search(self._tokenizer.piece(token), token)

    def allowed_tokens(self) -> int | None:
        arguments = self._arguments
        if not arguments:
            return None
        allowed = int.from_bytes(arguments.compute_bitmask(), "little")
        if arguments.is_error():
            _log_failure(arguments)
            self._arguments = None
            return None
        if self._grammars.text_tokens and self._tokenizer.takes_any_text(arguments):
            allowed |= self._grammars.text_tokens
        return allowed

    # Outside a tool call

    def _search(self, piece: bytes, token: int | None = None) -> None:
        text = self._previous + self._pending + piece
        # `concurrent` would give up the GIL for each token.
        match = self._grammars.landmarks.search(text, len(self._previous), partial=True, concurrent=False)
        start = match.start() if match and len(text) - match.start() <= _MAX_HEAD_BYTES else len(text)
        self._settle(text[len(self._previous) : start])
        self._pending = text[start:]
        if not match or match.partial or not self._pending:
            return

        self._pending = b""
        rest = text[match.end() :]
        if match["opens_reasoning"] or (match["closes_reasoning"] and self._is_reasoning):
            self._is_reasoning = bool(match["opens_reasoning"])
            self._code = CodeTracker()
            self._previous = b""
        elif arguments := self._arguments_after(match):
            self._arguments = arguments
            self._previous = b""
            if token is not None and rest == piece:  # the head ends in a lookahead, perhaps at a special token
                self._advance_arguments(arguments, token)
            else:
                self._spell_arguments(arguments, rest)
            return
        else:
            self._settle(match[0])
        self._search(rest)

    def _settle(self, text: bytes) -> None:
        if text:
            self._code.feed(text.decode("ascii", "replace"))
            self._previous = text[-1:]

    def _arguments_after(self, head: "regex.Match[bytes]") -> LLMatcher | None:
        """A matcher for the arguments, if this head opens a call to one of the tools."""
        source = self._grammars.sources.get((head["name"] or b"").strip())
        # A model that forgets to close its reasoning still calls the tool. One that muses does so in mid-sentence.
        is_musing = self._is_reasoning and self._previous not in (b"", b"\n")
        if source is None or self._code.is_in_code or is_musing:
            return None
        grammar = source if isinstance(source, Grammar) else self._tokenizer.compile(source)
        matcher = grammar.matcher
        if matcher.is_error():
            _log_failure(matcher)
            return None
        return matcher.deep_copy()

    # Inside one

    def _advance_arguments(self, arguments: LLMatcher, token: int) -> None:
        is_consumed = arguments.try_consume_tokens([token]) == 1
        if is_consumed and not arguments.is_accepting():
            return
        if is_consumed and self._tokenizer.backend.is_special_token(token):
            self._arguments = None
            return
        if is_consumed:  # to find where in this token the arguments end
            arguments.rollback(1)
        self._spell_arguments(arguments, self._tokenizer.piece(token))

    def _spell_arguments(self, arguments: LLMatcher, text: bytes) -> None:
        """Consumes it byte by byte. What comes after the arguments is searched for the next tool call."""
        for index in range(len(text)):
            tokens = self._tokenizer.backend.tokenize_bytes(text[index : index + 1])
            is_consumed = arguments.try_consume_tokens(tokens) == len(tokens)
            if not is_consumed or arguments.is_accepting():
                self._arguments = None
                self._search(text[index + 1 :])
                return


def _log_failure(matcher: LLMatcher) -> None:
    log.warning("A tool call's arguments are not held to their schema: %s", matcher.get_error()[:200])
