"""Turns one reply's tokens into its reasoning, its text and its tool calls."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from batching.text.content_logprobs import ContentLogprobs
from batching.text.detokenizer import score_token
from batching.text.input_processor import RequestGroup
from batching.text.stop_strings import StopFilter
from batching.types.conversation import Part, ScoredToken, Text
from batching.types.request import Delta, FinishReason


class ReplyDecoder:
    """A ReplyDecoder runs one reply through its detokenizer and its parser.

    It then applies what concerns only a chat's content, and not its reasoning or its tool calls: stop strings and
    logprobs. The detokenizer applies those that concern the whole reply.
    """

    def __init__(self, group: RequestGroup) -> None:
        self.finish: FinishReason | None = None
        self._group = group
        self._detokenizer = group.new_detokenizer()
        self._parser = group.prompt.new_parser()
        self._content_filter = StopFilter(group.content_stop_strings)
        self._content_logprobs = ContentLogprobs() if group.scores_only_content else None

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply, if any did."""
        return self._content_filter.matched or self._detokenizer.stop_string

    @property
    def token_count(self) -> int:
        """Up to and including the token that completed a stop string."""
        return self._detokenizer.token_count

    @property
    def has_broken_tool_call(self) -> bool:
        return self._parser.has_broken_tool_call

    def feed(self, delta: Delta) -> tuple[list[Part], tuple[ScoredToken, ...]]:
        """The parts that these tokens settle, and their logprobs. The result is the same for any split."""
        if not self._group.content_stop_strings and self._content_logprobs is None:
            return self.feed_at_once(delta)
        if len(delta.tokens) <= 1:
            return self._feed_token(delta)
        parts: list[Part] = []
        logprobs: list[ScoredToken] = []
        for single in _one_token_each(delta):
            new_parts, new_logprobs = self._feed_token(single)
            parts += new_parts
            logprobs += new_logprobs
            if self.finish:
                break
        return parts, tuple(logprobs)

    def feed_at_once(self, delta: Delta) -> tuple[list[Part], tuple[ScoredToken, ...]]:
        """Faster than `feed`, but it cannot tell at which token the content ends, or which tokens spell it."""
        text, logprobs = self._detokenizer.feed(delta)
        parts = self._parser.feed(text)
        if self._content_logprobs is not None:
            self._content_logprobs.add_content_spans(self._parser.text_spans)
        self.finish = self._detokenizer.finish
        if self.finish:
            parts += self._finish_parsing()
        if self._group.content_stop_strings:
            parts = self._cut_at_stop_string(parts)
        return parts, logprobs

    def _feed_token(self, delta: Delta) -> tuple[list[Part], tuple[ScoredToken, ...]]:
        if self._content_logprobs is None:
            return self.feed_at_once(delta)
        start = self._detokenizer.decoded_characters
        parts, _ = self.feed_at_once(replace(delta, logprobs=()))
        span = range(start, self._detokenizer.decoded_characters)
        tokenizer = self._group.tokenizer
        scored: list[ScoredToken] = []
        for token, logprobs in zip(delta.tokens, delta.logprobs, strict=True):
            is_hidden = delta.finish == "stop" or (token in tokenizer.special_tokens and not span)
            if not is_hidden:
                scored.append(score_token(tokenizer, token, logprobs, start))
        self._content_logprobs.add_tokens(scored, span)
        content = "".join(part.text for part in parts if isinstance(part, Text))
        return parts, self._content_logprobs.spell(content, has_ended=self.finish is not None)

    def _finish_parsing(self) -> list[Part]:
        # A stop string of the chat template's is one of the ways in which a model ends its turn.
        stop_string = self._detokenizer.stop_string
        ends_turn = stop_string is None or stop_string in self._group.prompt.stop_strings
        parts = self._parser.finish(is_cut_off=not (self._detokenizer.finish == "stop" and ends_turn))
        if self._content_logprobs is not None:
            self._content_logprobs.add_content_spans(self._parser.text_spans)
        return parts

    def _cut_at_stop_string(self, parts: Sequence[Part]) -> list[Part]:
        """The parts up to a stop string in the text, without the text that may still become one."""
        if self.token_count <= self._group.options.min_tokens:
            return list(parts)
        content_filter = self._content_filter
        kept: list[Part] = []
        for part in parts:
            if isinstance(part, Text):
                kept += _as_parts(content_filter.feed(part.text))
            else:
                kept += _as_parts(content_filter.release())
                kept.append(part)
            if content_filter.matched:
                self.finish = "stop"
                return kept
        if self.finish:
            kept += _as_parts(content_filter.release())
        return kept


def _as_parts(text: str) -> list[Part]:
    return [Text(text)] if text else []


def _one_token_each(delta: Delta) -> Iterator[Delta]:
    """The last has the finish."""
    last = len(delta.tokens) - 1
    for index in range(last):
        yield Delta(delta.tokens[index : index + 1], delta.logprobs[index : index + 1], 0, None)
    yield Delta(delta.tokens[last:], delta.logprobs[last:], 0, delta.finish)
