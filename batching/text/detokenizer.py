"""Turns one reply's tokens into text, as they come."""

from collections.abc import Container, Sequence

from tokenizers.decoders import DecodeStream

from batching.text.stop_strings import StopFilter
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Candidate, ScoredToken
from batching.types.request import Delta, FinishReason, Logprobs

_INCOMPLETE = "\ufffd"
_SURROGATES = 0xD800


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        mid_text: bool,
        shown: Container[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """A reply that goes on `mid_text` keeps the leading space that some decoders drop from a text's start."""
        self.finish: FinishReason | None = None
        self.token_count = 0
        self._tokenizer, self._shown, self._min_tokens = tokenizer, shown, min_tokens
        self._stops = StopFilter(stops)
        self._takes_runs = tokenizer.is_byte_level and not stops  # nothing then depends on where a token ends
        # The filter must see the special tokens in stop strings, although replies leave them out. Each is one
        # character that no text has, so that it is never cut in two.
        self._stand_ins: dict[str, str] = {}
        self._restart(mid_text)
        self._decoded_characters = self._sent_characters = 0
        self._scored: list[ScoredToken] = []

    @property
    def stop_string(self) -> str | None:
        return self._stops.stopped

    def feed(self, delta: Delta) -> tuple[str, tuple[ScoredToken, ...]]:
        """The new text, and the logprobs of the tokens that begin in it. The result is the same for any split."""
        text, spoken = "", len(delta.tokens) - (delta.finish == "stop")
        is_one_run = (
            self._takes_runs and not delta.logprobs and self._tokenizer.special_tokens.keys().isdisjoint(delta.tokens)
        )
        if is_one_run:
            text, self.token_count = self._decode_run(delta.tokens[:spoken]), self.token_count + len(delta.tokens)
        for place, token in enumerate(() if is_one_run else delta.tokens):
            self.token_count += 1
            if delta.logprobs:
                self._scored.append(self._score(token, delta.logprobs[place]))
            if place < spoken:
                new = self._decode(token)
                text += self._stops.feed(new) if self.token_count > self._min_tokens else new
            if self._stops.stopped:
                break
        if delta.finish and not self._stops.stopped:
            text += self._stops.feed(self._flush()) + self._stops.release()
        for character in self._stand_ins.values():
            text = text.replace(character, "")
        self.finish = "stop" if self._stops.stopped else delta.finish

        self._sent_characters += len(text)
        everything = self.finish and not self._stops.stopped
        due = tuple([scored for scored in self._scored if everything or scored.offset < self._sent_characters])
        del self._scored[: len(due)]
        return text, due

    def _decode(self, token: int) -> str:
        special = self._tokenizer.special_tokens.get(token)
        if special and special in self._shown:
            self._decoded_characters += len(special)
            return special
        if special and self._stops.mentions(special):
            if special not in self._stand_ins:
                self._stand_ins[special] = chr(_SURROGATES + len(self._stand_ins))
                self._stops.let_stand(self._stand_ins[special], special)
            return self._stand_ins[special]
        return self._decode_run((token,))

    def _decode_run(self, tokens: Sequence[int]) -> str:
        self._undecoded += tokens
        try:
            text: str | None = self._stream.step(self._tokenizer.backend, list(tokens))
        except Exception:  # A stray byte made a byte-fallback decoder disown text that it had given out.
            text = self._tokenizer.backend.decode(self._undecoded)
            self._restart(mid_text=True)
        if text is None:
            return ""
        self._undecoded.clear()
        self._decoded_characters += len(text)
        return text

    def _flush(self) -> str:
        """The whole characters in tokens that end with part of one."""
        return str(self._tokenizer.backend.decode(self._undecoded)).rstrip(_INCOMPLETE) if self._undecoded else ""

    def _restart(self, mid_text: bool) -> None:
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        if mid_text:
            self._stream.step(self._tokenizer.backend, self._tokenizer.any_word)

    def _score(self, token: int, logprobs: Logprobs) -> ScoredToken:
        piece = self._tokenizer.piece
        top = tuple(Candidate(other, piece(other), logprob) for other, logprob in logprobs.top)
        return ScoredToken(
            Candidate(token, piece(token), logprobs.chosen), top, self._decoded_characters, logprobs.rank
        )
