"""Draft tokens from an MTP head, an assistant or a small model. The device samples them, so the host only counts."""

from batching.types.step import MODEL_DRAFT

_USUAL_ACCEPTANCE_RATE = 0.7
_USUAL_RATE_WEIGHT = 2  # as that many verified tokens
_DECAY_PER_TOKEN = 0.99


class ModelProposer:
    """A ModelProposer proposes the draft model's tokens for one sequence, and keeps their acceptance rate.

    Only verified drafts can be scored. Scores fade as the text grows, so a model that did badly gets another try.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._length = len(tokens)
        self._hits = 0.0
        self._trials = 0.0

    @property
    def acceptance_rate(self) -> float:
        return (self._hits + _USUAL_ACCEPTANCE_RATE * _USUAL_RATE_WEIGHT) / (self._trials + _USUAL_RATE_WEIGHT)

    def propose(self, count: int) -> tuple[int, ...]:
        decay = _DECAY_PER_TOKEN ** (len(self._tokens) - self._length)
        self._length = len(self._tokens)
        self._hits *= decay
        self._trials *= decay
        return (MODEL_DRAFT,) * count

    def record(self, drafted: int, accepted: int) -> None:
        """The tokens after the first wrong one say nothing."""
        self._hits += accepted
        self._trials += min(drafted, accepted + 1)
