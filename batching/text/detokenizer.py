"""Incremental detokenization of one reply, with its stop strings and its logprobs."""

from collections.abc import Container, Sequence

from tokenizers.decoders import DecodeStream

from batching.text.stop_strings import StopFilter
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import ScoredToken, TokenLogprob
from batching.types.request import Delta, FinishReason, Logprobs

_REPLACEMENT_CHARACTER = "\ufffd"
_FIRST_SURROGATE = 0xD800


class Detokenizer:
    """A Detokenizer turns one reply's tokens into text as they come, and ends the reply at a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: Sequence[str],
        *,
        mid_text: bool,
        kept_special_tokens: Container[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """A reply that goes on `mid_text` keeps the leading space that some decoders drop from a text's start."""
        self.finish: FinishReason | None = None
        self.token_count = 0  # up to and including the one that completed a stop string
        self.decoded_characters = 0  # those that are held back included
        self._tokenizer = tokenizer
        self._kept_special_tokens = kept_special_tokens
        self._min_tokens = min_tokens
        self._stop_filter = StopFilter(stop_strings)
        # Nothing then depends on where a token ends.
        self._may_decode_in_bulk = tokenizer.is_byte_level and not stop_strings
        # The filter must see the special tokens in stop strings, although replies leave them out. Each gets as its
        # placeholder one character that no text has, so that it is never cut in two.
        self._placeholders: dict[str, str] = {}
        self._sent_characters = 0
        self._unsent_logprobs: list[ScoredToken] = []
        self._restart_stream(mid_text)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply, if any did."""
        return self._stop_filter.matched

    def feed(self, delta: Delta) -> tuple[str, tuple[ScoredToken, ...]]:
        """The new text, and the logprobs of the tokens that begin in it. The result is the same for any split."""
        stop_filter = self._stop_filter
        text_token_count = len(delta.tokens) - 1 if delta.finish == "stop" else len(delta.tokens)  # not the end token
        has_special_token = not self._tokenizer.special_tokens.keys().isdisjoint(delta.tokens)
        if self._may_decode_in_bulk and not delta.logprobs and not has_special_token:
            text = self._decode(delta.tokens[:text_token_count])
            self.token_count += len(delta.tokens)
        else:
            text = self._decode_one_by_one(delta, text_token_count)

        if delta.finish and not stop_filter.matched:
            text += stop_filter.feed(self._flush())
            text += stop_filter.release()
        for placeholder in self._placeholders.values():
            text = text.replace(placeholder, "")
        self.finish = "stop" if stop_filter.matched else delta.finish
        self._sent_characters += len(text)
        return text, self._pop_sent_logprobs() if self._unsent_logprobs else ()

    def _decode_one_by_one(self, delta: Delta, text_token_count: int) -> str:
        text = ""
        for index, token in enumerate(delta.tokens):
            self.token_count += 1
            if delta.logprobs:
                scored = score_token(self._tokenizer, token, delta.logprobs[index], self.decoded_characters)
                self._unsent_logprobs.append(scored)
            if index < text_token_count:
                piece = self._decode_token(token)
                text += self._stop_filter.feed(piece) if self.token_count > self._min_tokens else piece
            if self._stop_filter.matched:
                break
        return text

    def _decode_token(self, token: int) -> str:
        special_token = self._tokenizer.special_tokens.get(token)
        if special_token and special_token in self._kept_special_tokens:
            self.decoded_characters += len(special_token)
            return special_token
        if special_token and self._stop_filter.mentions(special_token):
            if special_token not in self._placeholders:
                placeholder = chr(_FIRST_SURROGATE + len(self._placeholders))
                self._placeholders[special_token] = placeholder
                self._stop_filter.add_placeholder(placeholder, special_token)
            return self._placeholders[special_token]
        return self._decode((token,))

    def _decode(self, tokens: Sequence[int]) -> str:
        """The whole characters that these tokens complete. Special tokens give none."""
        self._undecoded += tokens
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, list(tokens))
        except Exception:  # A stray byte made a byte-fallback decoder change text that it had already returned.
            text = self._tokenizer.backend.decode(self._undecoded)
            self._restart_stream(mid_text=True)
        if text is None:
            return ""
        self._undecoded.clear()
        self.decoded_characters += len(text)
        return text

    def _flush(self) -> str:
        """The whole characters in tokens that end with part of one."""
        if not self._undecoded:
            return ""
        text = str(self._tokenizer.backend.decode(self._undecoded)).rstrip(_REPLACEMENT_CHARACTER)
        self.decoded_characters += len(text)
        return text

    def _restart_stream(self, mid_text: bool) -> None:
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        if mid_text:
            self._stream.step(self._tokenizer.backend, self._tokenizer.sample_word)

    def _pop_sent_logprobs(self) -> tuple[ScoredToken, ...]:
        """Those of tokens whose text has been sent. The others could give away a stop string."""
        if self.finish and not self._stop_filter.matched:
            sent = tuple(self._unsent_logprobs)
        else:
            sent = tuple(token for token in self._unsent_logprobs if token.offset < self._sent_characters)
        del self._unsent_logprobs[: len(sent)]
        return sent


def score_token(tokenizer: Tokenizer, token: int, logprobs: Logprobs, offset: int) -> ScoredToken:
    chosen = TokenLogprob(token, tokenizer.piece(token), logprobs.chosen)
    top = tuple(TokenLogprob(other, tokenizer.piece(other), logprob) for other, logprob in logprobs.top)
    return ScoredToken(chosen, top, offset, logprobs.rank)
