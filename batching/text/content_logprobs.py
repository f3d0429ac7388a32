"""Picks the logprobs that spell a chat's content out of those of the whole reply."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from batching.types.conversation import ScoredToken


@dataclass(slots=True)
class _TokenRun:
    """A _TokenRun is the fewest tokens that give whole characters: one, unless a character takes several."""

    tokens: list[ScoredToken]
    span: range  # of the reply's text
    content: str = ""  # what of its text has been sent as content


class ContentLogprobs:
    """ContentLogprobs hold a reply's scored tokens until it is known how much of each is content.

    A token that is content only in part, such as one in which a stop string begins, is cut to that part.
    """

    def __init__(self) -> None:
        self._partial_character: list[ScoredToken] = []
        self._runs: deque[_TokenRun] = deque()
        self._unsent_spans: deque[range] = deque()

    def add_tokens(self, tokens: Iterable[ScoredToken], span: range) -> None:
        """`span` is what the reply's text has gained with them: nothing, if they end in part of a character."""
        self._partial_character += tokens
        if span:
            self._runs.append(_TokenRun(self._partial_character, span))
            self._partial_character = []

    def add_content_spans(self, spans: Iterable[range]) -> None:
        """Where in the reply's text the parser has found more content."""
        self._unsent_spans.extend(spans)

    def spell(self, content: str, has_ended: bool) -> tuple[ScoredToken, ...]:
        """The tokens that this newly sent content completes."""
        complete: list[_TokenRun] = []
        for character, offset in zip(content, self._pop_offsets(len(content)), strict=True):
            while self._runs[0].span.stop <= offset:
                complete.append(self._runs.popleft())
            self._runs[0].content += character
            if self._runs[0].span.stop == offset + 1:
                complete.append(self._runs.popleft())
        if has_ended:
            complete += self._runs
            self._runs.clear()
        return tuple(token for run in complete if run.content for token in _cut_to_content(run))

    def _pop_offsets(self, count: int) -> list[int]:
        """Where the content's next so many characters stand in the reply's text."""
        offsets: list[int] = []
        while len(offsets) < count:
            span = self._unsent_spans.popleft()
            missing = count - len(offsets)
            offsets += span[:missing]
            if span[missing:]:
                self._unsent_spans.appendleft(span[missing:])
        return offsets


def _cut_to_content(run: _TokenRun) -> Iterator[ScoredToken]:
    content = run.content.encode()
    start = b"".join(token.chosen.piece for token in run.tokens).find(content)
    if start < 0:  # the tokens' bytes are no valid UTF-8, and the content has U+FFFD in their place
        yield from run.tokens
        return
    end = start + len(content)
    for token in run.tokens:
        whole = token.chosen.piece
        piece = whole[max(0, start) : max(0, end)]
        if piece == whole:
            yield token
        elif piece:
            yield replace(token, chosen=replace(token.chosen, piece=piece))
        start -= len(whole)
        end -= len(whole)
