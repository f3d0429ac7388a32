"""What the scheduler and a runner tell each other about one step.

The records that are made for each token are not frozen, which would triple their cost. Nothing changes them either.
All can be pickled, as tensor-parallel workers get them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from batching.errors import BatchingError
from batching.types.model import Pooling
from batching.types.request import Logprobs, Request

PAGE_TOKENS = 16
NO_WINDOW = 1 << 30
MAX_DRAFT_TOKENS = 7  # of one sequence in one step
MAX_VERIFICATION_TOKENS = 64  # of a step's decodes and draft tokens together, if it has any of the second
MODEL_DRAFT = -1  # stands for a draft token that the draft model will sample on the device
NO_TOKEN = -1  # sampled in place of a token when the logits are not finite


@dataclass(frozen=True, slots=True)
class Admission:
    """An Admission gives a sequence a row of the device's buffers."""

    row: int
    request: Request
    tokens: tuple[int, ...]  # the prompt and, after a preemption, the reply so far
    computed_tokens: int  # found in the prefix cache
    page_tables: tuple[tuple[int, ...], ...]  # of the full layers, then of the windowed ones
    state: int = 0  # its slot, if the model has recurrent layers
    snapshot: int | None = None  # a slot to copy there first


@dataclass(slots=True)
class ScheduledTokens:
    """ScheduledTokens are one sequence's part of a step: a decode if `tokens` is 1, and otherwise a prefill chunk.

    The device knows which tokens they are, and where they go.
    """

    row: int
    start: int
    tokens: int
    samples: bool
    top_logprobs: int | None = None
    new_pages: tuple[tuple[int, int, int], ...] = ()  # page table, index in it, and page
    snapshot: int | None = None  # a slot to copy the row's state to afterwards
    prompt_logprob_tokens: tuple[
        int, ...
    ] = ()  # prompt tokens whose logprobs are wanted: the one after each of its first tokens
    prompt_top_logprobs: int = 0
    pooling: Pooling | None = None
    draft: tuple[int, ...] = ()  # draft tokens to verify after a decode
    draft_model_span: range = range(0)  # the positions that the draft model computes first


@dataclass(frozen=True, slots=True)
class AcceptedDraft:
    """An AcceptedDraft tells recurrent layers how many of a row's draft tokens of the step before to take in."""

    row: int
    tokens: int
    snapshot: int | None = None  # a slot for the row's state at the end of a page,
    snapshot_tokens: int = 0  # which comes after this many of them


@dataclass(frozen=True, slots=True)
class StepPlan:
    """A StepPlan is the scheduler's output: what one forward pass computes."""

    admissions: tuple[Admission, ...]
    work: tuple[ScheduledTokens, ...]  # decodes first
    vacated_rows: tuple[int, ...] = ()  # since the step before
    speculates: bool = False  # some of its work has a draft, or a span for the draft model
    accepted_drafts: tuple[AcceptedDraft, ...] = ()  # taken in after the admissions, and before the work

    @property
    def verifies_drafts(self) -> bool:
        return self.speculates and any(work.draft for work in self.work)

    @property
    def first_logit_rows(self) -> Sequence[int]:
        """Each part of its work has a row of the step's logits, followed by one for each of its draft tokens."""
        if not self.speculates:
            return range(len(self.work))
        return list(accumulate([1 + len(work.draft) for work in self.work[:-1]], initial=0))

    @property
    def needs_hidden_states(self) -> bool:
        """Whether it needs the hidden states of all its tokens, for prompt logprobs or pooling."""
        return any(work.prompt_logprob_tokens or work.pooling for work in self.work)


@dataclass(frozen=True, slots=True)
class StepResult:
    """A StepResult is a runner's output. Its fields are indexed as the plan's `work` is."""

    tokens: tuple[tuple[int, ...], ...]  # any accepted draft tokens, and the one sampled after them
    logprobs: dict[int, tuple[Logprobs, ...]]  # one for each of those
    elapsed_s: float
    prompt_logprobs: dict[int, tuple[Logprobs, ...]] = field(default_factory=dict)
    embeddings: dict[int, bytes] = field(default_factory=dict)  # pooled embeddings, in float32
    failures: dict[int, BatchingError] = field(default_factory=dict)  # why NO_TOKEN came, if not from the logits
    # Only for a step that speculates:
    draft_model_s: float = 0.0  # the part of `elapsed_s` before the model's own forward pass
    waited_s: float = 0.0  # from the end of the step before, while the device had no work
