"""The size of a batch, and the padded sizes that let batches share CUDA graphs."""

from bisect import bisect_left
from dataclasses import astuple, dataclass

from batching.ops.attention_metadata import TILE_TOKENS
from batching.types.memory import Capacity
from batching.types.step import StepPlan

# What batches are padded to. Beyond the end of a list, it is a multiple of _LARGE_STRIDE.
_DECODE_SEQUENCES = 1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 513, 32)
_PREFILL_TOKENS = 16, 32, *range(64, 513, 64), *range(640, 2049, 128)
_PREFILL_SEQUENCES = 8, 32, 64, 128, 256
_LARGE_STRIDE = 512

_MOST_COMMON_TOKENS = 512


@dataclass(frozen=True, slots=True)
class BatchSize:
    """A BatchSize holds the lengths of a ForwardBatch's tensors. Batches of one size share a CUDA graph."""

    tokens: int
    sequences: int  # each draft token counts as one
    prefill_tiles: int

    @classmethod
    def decode(cls, sequences: int) -> "BatchSize":
        return cls(sequences, sequences, prefill_tiles=0)

    @classmethod
    def padded_prefill(cls, tokens: int, sequences: int, capacity: Capacity) -> "BatchSize":
        """Prefill chunks beside any decodes. It has tiles enough for any division of its tokens among its sequences."""
        tokens = _round_up(tokens, _PREFILL_TOKENS, capacity.step_tokens)
        sequences = _round_up(sequences, _PREFILL_SEQUENCES, min(tokens, capacity.logit_rows))
        return cls(tokens, sequences, prefill_tiles=tokens // TILE_TOKENS + sequences)

    @classmethod
    def of(cls, plan: StepPlan) -> "BatchSize":
        """Without padding."""
        prefill_chunks = [work.tokens for work in plan.work if work.tokens > 1]
        draft_tokens = sum([len(work.draft) for work in plan.work]) if plan.speculates else 0
        sequences = len(plan.work) + draft_tokens
        tiles = sum(-(-tokens // TILE_TOKENS) for tokens in prefill_chunks)
        return cls(sequences - len(prefill_chunks) + sum(prefill_chunks), sequences, tiles)

    @classmethod
    def largest(cls, capacity: Capacity) -> "BatchSize":
        return cls.padded_prefill(capacity.step_tokens, capacity.logit_rows, capacity)

    def padded(self, capacity: Capacity) -> "BatchSize":
        if self.prefill_tiles:
            return self.padded_prefill(self.tokens, self.sequences, capacity)
        return self.decode(_round_up(self.sequences, _DECODE_SEQUENCES, capacity.logit_rows))

    @property
    def is_common(self) -> bool:
        """Decodes alone, or a short prefill beside a few of them."""
        return not self.prefill_tiles or (
            self.tokens <= _MOST_COMMON_TOKENS and self.sequences <= _PREFILL_SEQUENCES[0]
        )


def cuda_graph_sizes(capacity: Capacity) -> list[BatchSize]:
    """Every size that a padded batch can have, with the common ones first."""
    sizes = {BatchSize.decode(count).padded(capacity) for count in range(1, capacity.logit_rows + 1)}
    for tokens in _candidates(_PREFILL_TOKENS, capacity.step_tokens):
        for sequences in _candidates(_PREFILL_SEQUENCES, capacity.logit_rows):
            sizes.add(BatchSize.padded_prefill(tokens, min(sequences, tokens), capacity))
    return sorted(sizes, key=lambda size: (not size.is_common, *astuple(size)))


def _candidates(listed: tuple[int, ...], limit: int) -> list[int]:
    return [*listed, *range(_LARGE_STRIDE, limit, _LARGE_STRIDE), limit]


def _round_up(count: int, listed: tuple[int, ...], limit: int) -> int:
    if count <= listed[-1]:
        return min(limit, listed[bisect_left(listed, count)])
    return min(limit, -(-count // _LARGE_STRIDE) * _LARGE_STRIDE)
