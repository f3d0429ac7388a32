"""A model's tokenizer, with what tokenizer_config.json adds to it."""

import re
import threading
from collections.abc import Sequence
from contextlib import nullcontext

import tokenizers

from batching.checkpoint.source import Source
from batching.errors import ContextOverflow, InvalidRequest

# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_SLICE_CHARACTERS = 1 << 16
_CHARACTERS_A_TOKEN = 6  # more than prose or code has, so that a prompt that fits is seldom tokenized twice
_TOKENS_A_CUT = 32  # more than cutting a text in two can add
# Tokenizing takes a hundred times a text's size in memory, so only two long texts are at it at once.
_LONG_CHARACTERS, _long_texts = 1 << 17, threading.Semaphore(2)


class Tokenizer:
    def __init__(self, source: Source) -> None:
        self.backend = source.tokenizer()
        # Some files were saved with these on, which would cut or pad prompts in silence.
        self.backend.no_truncation()
        self.backend.no_padding()

        config = source.tokenizer_config
        for number, added in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
            if int(number) == self.backend.get_vocab_size():
                self.backend.add_tokens([tokenizers.AddedToken(**{k: v for k, v in added.items() if k != "__type"})])
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.added_tokens: dict[int, tokenizers.AddedToken] = self.backend.get_added_tokens_decoder()
        self.special_tokens = {number: token.content for number, token in self.added_tokens.items() if token.special}
        end_token = self.backend.token_to_id(self.named_tokens.get("eos_token", ""))
        self.end_tokens = frozenset(() if end_token is None else (end_token,))

        sample = self.backend.encode("a")
        self._opening = tuple(sample.ids[: [*sample.special_tokens_mask, 0].index(0)])
        self.any_word = list(self.encode("a"))
        self.is_byte_level = "ByteLevel" in repr(self.backend.decoder)

    def encode(self, text: str, backend: tokenizers.Tokenizer | None = None) -> tuple[int, ...]:
        """Special tokens written in the text are special tokens. None is added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"The prompt holds half of a character, {text[error.start]!a}.") from None
        with _long_texts if len(text) > _LONG_CHARACTERS else nullcontext():
            # The batch call lets go of the GIL.
            return tuple((backend or self.backend).encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def reach(self, text: str, most_tokens: int) -> int:
        """Where a text has surely passed that many tokens, if it is far longer; otherwise its length."""
        if len(text) > _CHARACTERS_A_TOKEN * most_tokens:
            for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
                most_tokens -= len(self.encode(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_A_CUT
                if most_tokens < 0:
                    return end
        return len(text)

    def check_reach(self, text: str, context_tokens: int) -> None:
        """A hopeless text is not worth the memory that tokenizing it would take."""
        if (end := self.reach(text, context_tokens)) < len(text):
            remark = f" or more in its first {end:,} of {len(text):,} characters"
            raise ContextOverflow(context_tokens + 1, context_tokens, remark)

    def opened(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """With one BOS in front, if this tokenizer adds one."""
        return tuple(tokens) if tuple(tokens[: len(self._opening)]) == self._opening else (*self._opening, *tokens)

    def piece(self, token: int) -> bytes:
        text: str = self.backend.id_to_token(token) or ""  # a model's vocabulary may be padded
        if token in self.added_tokens:
            return text.encode()
        if self.is_byte_level:
            return bytes(_BYTE_OF.get(character, 0x3F) for character in text)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", text):
            return bytes.fromhex(byte[1])
        return text.replace("▁", " ").encode()
