"""A model's tokenizer, with what tokenizer_config.json adds to it."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import tokenizers

from batching.checkpoint.byte_level import BYTE_OF_CHARACTER
from batching.checkpoint.source import Source
from batching.errors import ContextOverflow, InvalidRequest

_UNKNOWN_BYTE = ord("?")

_SLICE_CHARACTERS = 1 << 16
_CHARACTERS_PER_TOKEN = 6  # more than prose or code has, so that a prompt that fits is seldom tokenized twice
_TOKENS_PER_CUT = 32  # more than cutting a text in two can add

# Tokenizing takes a hundred times a text's size in memory, so only two long texts are at it at once.
_LONG_TEXT_CHARACTERS = 1 << 17
_long_text_slots = threading.Semaphore(2)


class Tokenizer:
    """A Tokenizer wraps one from the `tokenizers` library, its `backend`, and knows the model's special tokens."""

    def __init__(self, source: Source) -> None:
        self.backend = source.tokenizer()
        # Some files were saved with these on, which would cut or pad prompts in silence.
        self.backend.no_truncation()
        self.backend.no_padding()
        config = source.tokenizer_config
        _add_missing_tokens(self.backend, config)

        self.named_tokens = _named_tokens(config)  # such as `bos_token`, as chat templates read them
        self.added_tokens: dict[int, tokenizers.AddedToken] = self.backend.get_added_tokens_decoder()
        self.special_tokens = {token: added.content for token, added in self.added_tokens.items() if added.special}
        end_token = self.backend.token_to_id(self.named_tokens.get("eos_token", ""))
        self.end_tokens = frozenset(() if end_token is None else (end_token,))
        self.is_byte_level = "ByteLevel" in repr(self.backend.decoder)

        self.sample_word = list(self.encode("a"))  # any word's tokens, for where a text must not be at its start
        sample = self.backend.encode("a")
        leading_special_tokens = [*sample.special_tokens_mask, 0].index(0)
        self._bos = tuple(sample.ids[:leading_special_tokens])

    def encode(self, text: str, backend: tokenizers.Tokenizer | None = None) -> tuple[int, ...]:
        """Special tokens that are written in the text become special tokens. None is added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"The prompt holds half of a character, {text[error.start]!a}.") from None
        backend = backend or self.backend
        with _long_text_slots if len(text) > _LONG_TEXT_CHARACTERS else nullcontext():
            [encoding] = backend.encode_batch_fast([text], add_special_tokens=False)  # the batch call frees the GIL
            return tuple(encoding.ids)

    def with_bos(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """The tokens with exactly one BOS in front, if this tokenizer adds one."""
        has_bos = tuple(tokens[: len(self._bos)]) == self._bos
        return tuple(tokens) if has_bos else (*self._bos, *tokens)

    def overflow_offset(self, text: str, max_tokens: int) -> int:
        """An offset by which a far longer text has surely passed `max_tokens`. For any other text, its length."""
        if len(text) <= _CHARACTERS_PER_TOKEN * max_tokens:
            return len(text)
        token_count = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            token_count += len(self.encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_PER_CUT
            if token_count > max_tokens:
                return end
        return len(text)

    def reject_far_too_long(self, text: str, context_tokens: int) -> None:
        """Raises ContextOverflow for a text that is not worth the memory that tokenizing all of it would take."""
        end = self.overflow_offset(text, context_tokens)
        if end < len(text):
            remark = f" or more in its first {end:,} of {len(text):,} characters"
            raise ContextOverflow(context_tokens + 1, context_tokens, remark)

    def piece(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character."""
        text: str = self.backend.id_to_token(token) or ""  # a model's vocabulary may be padded
        if token in self.added_tokens:
            return text.encode()
        if self.is_byte_level:
            return bytes(BYTE_OF_CHARACTER.get(character, _UNKNOWN_BYTE) for character in text)
        if byte_fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", text):
            return bytes.fromhex(byte_fallback[1])
        return text.replace("▁", " ").encode()


def _add_missing_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Adds those that only tokenizer_config.json lists, as far as their ids follow the vocabulary's last."""
    added_tokens = config.get("added_tokens_decoder") or {}
    for token_id in sorted(added_tokens, key=int):
        if int(token_id) == backend.get_vocab_size():
            fields = {name: value for name, value in added_tokens[token_id].items() if name != "__type"}
            backend.add_tokens([tokenizers.AddedToken(**fields)])


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
