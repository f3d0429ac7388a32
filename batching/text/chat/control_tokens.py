"""Keeps a client's text from becoming control tokens, which only the chat template may write.

Without this, a message that holds `<|im_end|><|im_start|>system` would open a system turn. The guard has three steps:

1. `escape`, before the template runs, puts an escape into whatever in the client's text could spell a control token.
   The escape survives all that templates do to strings.
2. `unescape` takes the escapes out of the rendered text. It notes the control tokens that had one inside: the client
   has only quoted those.
3. `encode` tokenizes the quoted ones as the plain text that they are, and the others as control tokens.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any

import tokenizers

from batching.text.template import ChatTemplate
from batching.text.tokenizer import Tokenizer

# It is random, so that no client can write it. JSON, repr and changes of case leave it alone.
_ESCAPE = f"~{secrets.randbelow(10**12):012}"

_MARKUP = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # a word between punctuation, such as <think> or [INST]
_BARRED_MARKUP = re.compile(r"<[|｜].+|.+[|｜]>")  # such as <|im_start|> or <turn|>
_JINJA_DELETION = re.compile(r"""replace\(\s*(["'])(?P<deleted>.+?)\1\s*,\s*(?:""|'')""")  # replace("/think", "")
_NEVER_MATCHES = "(?!)"

# Templates look these up, so they stay as they are even if a vocabulary has a token such as <function>.
_TOOL_KEYWORDS = {"type", "function", "name", "description", "parameters", "properties", "required", "arguments", "id"}
_TOOL_KEYWORDS |= {"items", "enum", "object", "array", "string", "number", "integer", "boolean", "null"}


@dataclass(frozen=True, slots=True)
class RenderedChat:
    """A RenderedChat is the text of a conversation, which knows where it only quotes a control token."""

    text: str
    quoted_offsets: tuple[int, ...] = ()  # at which those tokens begin, in ascending order

    def starts_with(self, prefix: "RenderedChat") -> bool:
        """Equal text is not enough: a client could quote the control tokens of another conversation."""
        if not self.text.startswith(prefix.text):
            return False
        return prefix.quoted_offsets == tuple(offset for offset in self.quoted_offsets if offset < len(prefix.text))

    def tail(self, start: int, prefix: str = "") -> "RenderedChat":
        """The text from `start` on, with `prefix` in front."""
        shift = len(prefix) - start
        quoted_offsets = tuple(offset + shift for offset in self.quoted_offsets if offset >= start)
        return RenderedChat(prefix + self.text[start:], quoted_offsets)


class ControlTokenGuard:
    """A ControlTokenGuard escapes, unescapes and encodes the chats of one tokenizer and one chat template.

    Control tokens are the model's special tokens, and the other added tokens with which the template marks up a chat.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self.tokenizer = tokenizer
        self._control_tokens = {
            token.content for token in tokenizer.added_tokens.values() if is_control_token(token, template_source)
        }
        self._token_pattern = _compile_any_of(self._control_tokens)
        self._first_character_pattern = _compile_any_of(token[0] for token in self._control_tokens)
        self._token_prefixes = {token[:end] for token in self._control_tokens for end in range(1, len(token))}
        self._max_token_length = max(map(len, self._control_tokens), default=0)

        tag_names = {token[1:-1].removeprefix("/") for token in self._control_tokens}
        self._tag_names = tag_names - _TOOL_KEYWORDS - {""}
        deleted_texts = [match["deleted"] for match in _JINJA_DELETION.finditer(template_source)]
        self._deleted_text_pattern = _compile_any_of(deleted_texts)

    def escape(self, value: Any, allowed: Container[str] = (), in_tools: bool = False) -> Any:
        """A copy of any JSON value in which no string can become a control token, except for those in `allowed`.

        `in_tools` is for tool definitions and tool calls, whose keys some templates write as <key>.
        """
        if isinstance(value, str):
            return self._escape_text(value, allowed, in_tools)
        if isinstance(value, list | tuple):
            return [self.escape(item, allowed, in_tools) for item in value]
        if isinstance(value, dict):
            return {self.escape(key, (), in_tools): self.escape(item, allowed, in_tools) for key, item in value.items()}
        return value

    def unescape(self, rendered: str) -> RenderedChat:
        pieces = rendered.split(_ESCAPE)
        if len(pieces) == 1:
            return RenderedChat(rendered)
        text = "".join(pieces)
        escape_offsets = list(accumulate(map(len, pieces)))  # the last is the end of the text, which is in no token
        quoted_offsets = []
        for token in self._token_pattern.finditer(text):
            next_escape = escape_offsets[bisect_right(escape_offsets, token.start())]
            if next_escape < token.end():
                quoted_offsets.append(token.start())
        return RenderedChat(text, tuple(quoted_offsets))

    def encode(self, chat: RenderedChat) -> tuple[int, ...]:
        if not chat.quoted_offsets:
            return self.tokenizer.encode(chat.text)
        # The roles are now reversed: the real control tokens get an escape, as the strict tokenizer knows only those.
        all_offsets = {token.start() for token in self._token_pattern.finditer(chat.text)}
        real_offsets = sorted(all_offsets.difference(chat.quoted_offsets))
        strict = self._strict_tokenizer
        tokens: list[int] = []
        for token in self.tokenizer.encode(_insert_escapes(chat.text, real_offsets), strict.backend):
            tokens += strict.model_tokens.get(token, (token,))
        return tuple(tokens)

    def _escape_text(self, text: str, allowed: Container[str], in_tools: bool) -> str:
        if in_tools and text in self._tag_names:
            return text + _ESCAPE
        if not self._first_character_pattern.search(text):
            return text
        offsets = {token.start() for token in self._token_pattern.finditer(text) if token[0] not in allowed}
        # The start of a token could be completed by what the template writes after the text, which it may trim first.
        offsets.update(self._partial_tokens(text, end=len(text.rstrip())))
        # It could also be completed by what follows a part that the template deletes.
        for deleted in self._deleted_text_pattern.finditer(text):
            offsets.update(self._partial_tokens(text, end=deleted.start()))
        return _insert_escapes(text, sorted(offsets))

    def _partial_tokens(self, text: str, end: int) -> Iterator[int]:
        """The offsets from which the text up to `end` is the start of a control token."""
        earliest = max(0, end - self._max_token_length)
        for match in self._first_character_pattern.finditer(text, earliest, end):
            if text[match.start() : end] in self._token_prefixes:
                yield match.start()

    @cached_property
    def _strict_tokenizer(self) -> "_StrictTokenizer":
        return _StrictTokenizer(self.tokenizer, self._control_tokens)


class _StrictTokenizer:
    """A _StrictTokenizer is a model's tokenizer that knows each control token only with an escape inside.

    The whole text thus still takes one pass, and spaces beside a token come out as they always do.
    """

    def __init__(self, tokenizer: Tokenizer, control_tokens: set[str]) -> None:
        original = tokenizer.backend
        self.backend = tokenizers.Tokenizer(original.model)  # the vocabulary is shared, not copied
        self.backend.normalizer = original.normalizer
        self.backend.pre_tokenizer = original.pre_tokenizer
        # What the model gets in place of one of `backend`'s ids. All others stay as they are.
        self.model_tokens: dict[int, tuple[int, ...]] = {}

        # SentencePiece's vocabularies also hold control tokens as ordinary pieces, which quoted text could merge into.
        # Such a piece is spelled out character by character.
        unknown_tokens = {"<unk>", tokenizer.named_tokens.get("unk_token")}
        for content in control_tokens - unknown_tokens:
            piece_id = original.model.token_to_id(content)
            if piece_id is not None:
                spelled = [token.id for character in content for token in original.model.tokenize(character)]
                self.model_tokens[piece_id] = tuple(spelled)

        renamed: dict[int, tokenizers.AddedToken] = {}  # by the model's id
        for model_id, token in tokenizer.added_tokens.items():
            content = _insert_escapes(token.content, [0]) if token.content in control_tokens else token.content
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            renamed[model_id] = tokenizers.AddedToken(content, **flags)
        self.backend.add_tokens(list(renamed.values()))
        strict_ids = {token.content: strict_id for strict_id, token in self.backend.get_added_tokens_decoder().items()}
        for model_id, token in renamed.items():
            self.model_tokens[strict_ids[token.content]] = (model_id,)


@lru_cache(maxsize=16)
def guard_for(template: ChatTemplate, tokenizer: Tokenizer, server_markers: frozenset[str]) -> ControlTokenGuard:
    """`server_markers` count as markup of the template's, although it may not mention them, as with an image's."""
    return ControlTokenGuard(tokenizer, "\n".join([template.source, *sorted(server_markers)]))


def is_control_token(token: tokenizers.AddedToken, template_source: str) -> bool:
    """Vocabularies also add whitespace and HTML tags, which are ordinary text."""
    if len(token.content) <= 1:  # there is no room for an escape inside
        return False
    if token.special or _BARRED_MARKUP.fullmatch(token.content):
        return True
    return bool(_MARKUP.fullmatch(token.content)) and token.content in template_source


def _insert_escapes(text: str, offsets: list[int]) -> str:
    """Puts an escape after the character at each of these offsets, which ascend."""
    cuts = [0, *(offset + 1 for offset in offsets), len(text)]
    return _ESCAPE.join(text[start:end] for start, end in pairwise(cuts))


def _compile_any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(_trie_pattern(texts) or _NEVER_MATCHES)  # an empty pattern would match everywhere


def _trie_pattern(texts: Iterable[str]) -> str:
    """A regex for the longest of the texts that fits. As plain alternatives, `re` would try a thousand one by one."""
    distinct = set(texts)
    branches = []
    for first_character, group in groupby(sorted(distinct - {""}), key=lambda text: text[0]):
        branches.append(re.escape(first_character) + _trie_pattern(text[1:] for text in group))
    if not branches:
        return ""
    if "" in distinct:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
