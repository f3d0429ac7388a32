"""What the scheduler and a runner tell each other about one step."""

from dataclasses import dataclass, field

from batching.errors import BatchingError
from batching.types.model import Pooling
from batching.types.request import Logprobs, Request

PAGE_TOKENS = 16
NO_WINDOW = 1 << 30
MOST_STEPWISE_TOKENS = 64
NO_TOKEN = -1  # sampled in place of a token when the logits are not finite


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence takes over a row of the device's buffers."""

    row: int
    request: Request
    tokens: tuple[int, ...]  # the prompt and, after a preemption, the reply so far
    computed_tokens: int  # found in the prefix cache
    page_tables: tuple[tuple[int, ...], ...]  # of the full layers, then of the windowed ones
    state: int = 0  # its slot, if the model has recurrent layers
    snapshot: int | None = None  # a slot to copy there first


@dataclass(slots=True)
class ScheduledTokens:
    """Compute `tokens` tokens of a row. The device knows which they are, and where they go."""

    row: int
    start: int
    tokens: int
    samples: bool
    top_logprobs: int | None = None
    new_pages: tuple[tuple[int, int, int], ...] = ()  # page table, place in it, and page
    snapshot: int | None = None  # a slot to copy the row's state to afterwards
    scored: tuple[int, ...] = ()  # prompt tokens whose logprobs are wanted: the one after each of its first tokens
    scored_alternatives: int = 0
    pooling: Pooling | None = None
    draft: tuple[int, ...] = ()  # guesses at the tokens after these, which recurrent states do not take in


@dataclass(frozen=True, slots=True)
class StepPlan:
    admissions: tuple[Admission, ...]
    work: tuple[ScheduledTokens, ...]  # single tokens first
    vacated_rows: tuple[int, ...] = ()  # since the step before
    stepwise: bool = False  # it has no prompts, and each of its few tokens runs as if it were a sequence's only one

    @property
    def reads_states(self) -> bool:
        return any(work.scored or work.pooling for work in self.work)


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: tuple[tuple[int, ...], ...]  # for each Work: what it sampled, for as long as its draft held
    logprobs: dict[int, Logprobs]  # by index of the Work
    elapsed_s: float
    prompt_logprobs: dict[int, tuple[Logprobs, ...]] = field(default_factory=dict)
    vectors: dict[int, bytes] = field(default_factory=dict)
    failures: dict[int, BatchingError] = field(default_factory=dict)  # why NO_TOKEN came, if not from the logits
