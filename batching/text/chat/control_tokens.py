"""Keeps a client's text from becoming control tokens, which only the chat template may write.

Before the template runs, an escape goes into whatever could spell a control token. It survives all that templates do to
strings. Afterwards it is taken out, and a control token that had one inside is tokenized as the plain text that it is.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any

import tokenizers

from batching.text.template import ChatTemplate
from batching.text.tokenizer import Tokenizer

_ESCAPE = f"~{secrets.randbelow(10**12):012}"  # JSON, repr and changes of case leave it alone
# Vocabularies also add whitespace and HTML tags, which are ordinary text.
_MARK = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_BARRED_MARK = re.compile(r"<[|｜].+|.+[|｜]>")
_DELETED_TEXT = re.compile(r"""replace\(\s*(["'])(.+?)\1\s*,\s*(?:""|'')""")
# Templates look these up, so they stay as they are even if a vocabulary has a token such as <function>.
_TOOL_WORDS = {"type", "function", "name", "description", "parameters", "properties", "required", "arguments", "id"}
_TOOL_WORDS |= {"items", "enum", "object", "array", "string", "number", "integer", "boolean", "null"}


@dataclass(frozen=True, slots=True)
class ChatText:
    """This is a rendered conversation, with the places at which it only quotes a control token."""

    text: str
    quotes: tuple[int, ...] = ()

    def starts_with(self, other: "ChatText") -> bool:
        if not self.text.startswith(other.text):
            return False
        return other.quotes == tuple(place for place in self.quotes if place < len(other.text))

    def after(self, start: int, prefix: str = "") -> "ChatText":
        quotes = tuple(place - start + len(prefix) for place in self.quotes if place >= start)
        return ChatText(prefix + self.text[start:], quotes)


class ControlTokens:
    """These are a model's special tokens, and the other added tokens with which its template marks up a chat."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        def is_control(token: tokenizers.AddedToken) -> bool:
            is_templates = _MARK.fullmatch(token.content) and token.content in template_source
            return len(token.content) > 1 and bool(
                token.special or is_templates or _BARRED_MARK.fullmatch(token.content)
            )

        self.tokenizer = tokenizer
        self._ids = {token.content: number for number, token in tokenizer.added_tokens.items() if is_control(token)}
        self._pattern = _matching(self._ids)
        self._openers = _matching(text[0] for text in self._ids)
        self._beginnings = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._tag_names = {text[1:-1].removeprefix("/") for text in self._ids} - _TOOL_WORDS - {""}
        self._longest = max(map(len, self._ids), default=0)
        self._seams = _matching(found[2] for found in _DELETED_TEXT.finditer(template_source))

    def escaped(self, value: Any, kept: Container[str] = (), in_tools: bool = False) -> Any:
        """A copy of any JSON value. Tokens in `kept` stay control tokens."""
        if isinstance(value, dict):
            return {self.escaped(key, (), in_tools): self.escaped(each, kept, in_tools) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(each, kept, in_tools) for each in value]
        if not isinstance(value, str):
            return value
        if in_tools and value in self._tag_names:  # some templates write a schema's keys as <key>
            return value + _ESCAPE
        if not self._openers.search(value):
            return value
        places = {found.start() for found in self._pattern.finditer(value) if found[0] not in kept}
        # What follows the text, or follows a part that the template deletes, could complete a token.
        for end in (len(value.rstrip()), *(found.start() for found in self._seams.finditer(value))):
            openers = self._openers.finditer(value, max(0, end - self._longest), end)
            places.update(found.start() for found in openers if value[found.start() : end] in self._beginnings)
        return _with_escapes(value, sorted(places))

    def read(self, rendered: str) -> ChatText:
        pieces = rendered.split(_ESCAPE)
        if len(pieces) == 1:
            return ChatText(rendered)
        text, escapes = "".join(pieces), list(accumulate(map(len, pieces)))
        spans = (found.span() for found in self._pattern.finditer(text))
        return ChatText(text, tuple(start for start, end in spans if escapes[bisect_right(escapes, start)] < end))

    def encode(self, chat: ChatText) -> tuple[int, ...]:
        if not chat.quotes:
            return self.tokenizer.encode(chat.text)
        backend, original_ids = self._strict_tokenizer
        real = {found.start() for found in self._pattern.finditer(chat.text)}.difference(chat.quotes)
        tokens: list[int] = []
        for token in self.tokenizer.encode(_with_escapes(chat.text, sorted(real)), backend):
            tokens += original_ids.get(token, (token,))
        return tuple(tokens)

    @cached_property
    def _strict_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, tuple[int, ...]]]:
        """One that knows control tokens only with an escape inside, and the model's ids for those of its own.

        The whole text still takes one pass, so spaces beside a token come out as they always do.
        """
        original = self.tokenizer.backend
        strict = tokenizers.Tokenizer(original.model)  # which is shared, not copied
        strict.normalizer, strict.pre_tokenizer = original.normalizer, original.pre_tokenizer
        renamed = {}
        for number, token in self.tokenizer.added_tokens.items():
            content = _with_escapes(token.content, [0] if token.content in self._ids else [])
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            renamed[number] = tokenizers.AddedToken(content, **flags)
        strict.add_tokens(list(renamed.values()))
        original_ids: dict[int, tuple[int, ...]] = {}
        # SentencePiece's vocabularies hold them as ordinary pieces too, which text could merge into.
        for content in self._ids.keys() - {"<unk>", self.tokenizer.named_tokens.get("unk_token")}:
            number = original.model.token_to_id(content)
            if number is not None:
                original_ids[number] = tuple(
                    token.id for letter in content for token in original.model.tokenize(letter)
                )
        strict_ids = {token.content: number for number, token in strict.get_added_tokens_decoder().items()}
        original_ids |= {strict_ids[token.content]: (number,) for number, token in renamed.items()}
        return strict, original_ids


@lru_cache(maxsize=16)
def control_tokens_of(template: ChatTemplate, tokenizer: Tokenizer, marks: str) -> ControlTokens:
    """`marks` holds those that the server writes into messages, such as an image's."""
    return ControlTokens(tokenizer, f"{template.source}\n{marks}")


def _with_escapes(text: str, places: list[int]) -> str:
    """One after the character at each of these places, which ascend."""
    cuts = [0, *(place + 1 for place in places), len(text)]
    return _ESCAPE.join(text[start:end] for start, end in pairwise(cuts))


def _matching(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(_any_of(texts) or "(?!)")  # an empty pattern would match everywhere


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest that fits. It is a trie, as `re` would try a thousand alternatives one by one."""
    ordered = sorted(set(texts))
    groups = groupby(filter(None, ordered), lambda text: text[0])
    branches = [re.escape(first) + _any_of(text[1:] for text in group) for first, group in groups]
    if not branches:
        return ""
    if "" in ordered:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
