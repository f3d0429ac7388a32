"""The data that moves between the layers, and the two interfaces that it crosses. All of it can be pickled.

The records that are made for each token are not frozen, which would triple their cost. Nothing changes them either.
"""

import hashlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from batching.caller import current_caller
from batching.errors import BatchingError
from batching.settings import Loading, ModelSettings, Sampling

PAGE_TOKENS = 16
NO_WINDOW = 1 << 30
SLOT_RANKS = 16  # that one of a model's slots for adapters holds
MOST_STEPWISE_TOKENS = 64
NO_TOKEN = -1  # sampled in place of a token when the logits are not finite

T = TypeVar("T")
FinishReason = Literal["stop", "length", "canceled"]
Pooling = Literal["first", "mean", "last"]


@dataclass(frozen=True, slots=True)
class Weights:
    """What gets loaded. Models that differ only in request defaults have equal weights, and share one load."""

    path: Path  # a folder or a GGUF file
    stamp: int  # changes with the files
    settings: Loading
    default_context: int | None = None  # in place of the model's own; unlike --max-seq-len, it shrinks to fit


class AdapterPart(NamedTuple):
    down: str  # the names of LoRA's A and B in the file
    up: str
    rank: int
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    path: Path  # of its tensors
    stamp: int  # changes with the files
    parts: Mapping[str, AdapterPart] = field(compare=False, repr=False)  # by the name of the base's projection

    @property
    def rank(self) -> int:
        return max(part.rank for part in self.parts.values())

    @property
    def slots(self) -> int:
        return -(-self.rank // SLOT_RANKS)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    created: int  # Unix seconds
    weights: Weights
    settings: ModelSettings  # with every layer applied but the request's
    context_tokens: int
    vocabulary: int
    end_tokens: frozenset[int]
    opening_turns: tuple[tuple[str, str], ...] = ()  # role and content, put after every chat's system prompt
    pooling: Pooling | None = None  # set for an embedding model
    owner: str | None = None  # the one tenant that may use it, besides admins
    adapter: Adapter | None = None  # on `weights`, which it shares with its base
    parent: str | None = None  # the name of that base, if it has one
    suppressed_tokens: frozenset[int] = frozenset()  # never sampled


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """Its embeddings stand in for the prompt's tokens at `places`, in order."""

    places: tuple[range, ...]
    digest: bytes  # stands for its content
    inputs: Mapping[str, Any]  # numpy arrays, as the vision tower takes them


@dataclass(frozen=True, slots=True)
class Thinking:
    """Each of these is a run of tokens."""

    opening: tuple[int, ...]  # empty if the prompt has opened the thought
    closing: tuple[int, ...]
    budget_tokens: int | None = None  # after which `closing` is forced


@dataclass(frozen=True, slots=True)
class Guide:
    """What a reply may say. The host turns it into a mask for each token."""

    grammar: str | None = None  # as llguidance's LLMatcher takes it
    thinking: Thinking | None = None  # the grammar holds from the end of a thought, if the reply starts with one
    min_tokens: int = 0
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens
    allowed: frozenset[int] = frozenset()  # if any, no other token may come


def cache_scope(tenant: str, salt: str) -> bytes:
    """Whatever is cached for a request is found only by requests of the same scope."""
    return hashlib.sha256(repr((tenant, salt)).encode()).digest()


@dataclass(frozen=True, slots=True)
class Request:
    model: ModelInfo
    prompt: tuple[int, ...]
    sampling: Sampling
    seed: int  # 64 bits
    max_tokens: int | None  # None runs to the end of the context
    end_tokens: frozenset[int]
    top_logprobs: int | None = None  # None reports no logprobs at all
    shared_tokens: int = 0  # the system prompt and tools, with which other conversations will start too
    guide: Guide | None = None
    images: tuple[Image, ...] = ()
    unsplit: tuple[range, ...] = ()  # places in the prompt whose tokens see each other, and so share a step
    prompt_logprobs: int | None = None  # alternatives for each of the prompt's tokens
    pooling: Pooling | None = None  # its first token comes with a vector; all but `last` need the prompt unsplit
    dry_breakers: frozenset[int] = frozenset()  # the tokens that `sampling.dry_sequence_breakers` stands for
    tenant: str = field(default_factory=lambda: current_caller().tenant)  # tenants share no cached prefix
    priority: int = 0  # above 0 is background work
    cache_salt: str = ""  # nor do requests with different salts

    @property
    def cache_scope(self) -> bytes:
        return cache_scope(self.tenant, self.cache_salt)

    @property
    def adapter(self) -> Adapter | None:
        return self.model.adapter if self.model else None  # a scheduler can be run with no model

    @property
    def takes_drafts(self) -> bool:
        """Whether each of its tokens can be sampled without knowing the one before."""
        return self.sampling.is_plain and self.guide is None and self.top_logprobs is None and not self.pooling


@dataclass(frozen=True, slots=True)
class Logprobs:
    chosen: float
    top: tuple[tuple[int, float], ...]
    rank: int = 0  # of the chosen token, from 1


@dataclass(slots=True)
class Delta:
    """A reply's new tokens. With the finish `stop`, the last of them is the end token."""

    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]  # one for each token, if asked for
    cached_tokens: int
    finish: FinishReason | None
    queued_s: float = 0.0  # from its arrival until its first step, a swap included
    # These two come with the first token.
    prompt_logprobs: tuple[Logprobs, ...] = ()  # from the prompt's second token on
    vector: bytes = b""  # float32


class Generator(Protocol):
    """The engine, as `text` sees it."""

    async def describe(self, name: str | None) -> ModelInfo:
        """Loads nothing. None names the model that the server was started with."""

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Closing the iterator aborts the request."""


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
class Work:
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
    work: tuple[Work, ...]  # single tokens first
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


@dataclass(frozen=True, slots=True)
class Capacity:
    context_tokens: int
    step_tokens: int
    rows: int
    pages: int
    window: int = 0  # in tokens, if some layers free the pages behind theirs
    window_pages: int = 0
    states: int = 0  # of recurrent layers, snapshots included
    reuses_prefixes: bool = True
    cache_8bit: bool = False
    speculates: bool = False
    adapter_slots: int = 0

    @property
    def logit_rows(self) -> int:
        """Each token of a draft takes one."""
        return max(self.rows, min(self.step_tokens, 16) * self.speculates)

    @property
    def table_pages(self) -> tuple[int, ...]:
        return (self.pages, self.window_pages) if self.window else (self.pages,)


@dataclass(frozen=True, slots=True)
class Costs:
    """Bytes that a model needs for each..."""

    cached_token: int
    step_token: int
    row: int
    window_token: int = 0
    state: int = 0
    window: int = 0  # in tokens; 0 where no layer frees its pages
    reuses_prefixes: bool = True
    adapter_slot: int = 0
    adapter_slots: int = 0  # how many of those it gets
    image: int = 0  # while the vision tower runs


@dataclass(frozen=True, slots=True)
class Defaults:
    """What suits a kind of device."""

    step_tokens: int
    rows: int
    cache_bytes: int | None  # None takes all that is free


@dataclass(frozen=True, slots=True)
class Site:
    """A device, and the memory that a model could have there."""

    name: str
    is_card: bool
    defaults: Defaults
    free_bytes: int


class Share(NamedTuple):
    """What one device holds of a model."""

    device: int  # 0 is the first, and 1 the first of `Backend.others`
    layers: range  # empty unless it is split
    weight_bytes: int
    costs: Costs


class Runner(Protocol):
    """A model's cache, buffers and graphs, as the engine sees it. Only the device thread calls its methods."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def asynchronous(self) -> bool:
        """Whether a step goes on after `sample` has returned."""

    @property
    def slot_bytes(self) -> Sequence[int]:
        """For each kind of cache that can be saved: full pages, then any windowed pages, then any states."""

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]: ...

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None: ...

    def forward(self, plan: StepPlan) -> None: ...

    def sample(self, plan: StepPlan) -> None: ...

    def collect(self) -> StepResult:
        """Wait for the oldest step. This is the one point where the host waits for the device."""

    def close(self) -> None:
        """Give back all memory."""


@runtime_checkable
class Adapting(Protocol):
    """A runner that has slots for adapters."""

    def read_adapter(self, adapter: Adapter) -> Callable[[Sequence[int]], None]:
        """On any thread. What it returns puts the adapter into those slots, on the device thread."""


@runtime_checkable
class CapturingAhead(Protocol):
    """A runner that can use idle time to capture the graphs of steps that have not come yet."""

    @property
    def has_graphs_to_capture(self) -> bool:
        """On any thread."""

    def capture_next(self) -> None:
        """Called with no step in flight. It takes about as long as one eager step and its capture."""


class LoadContext(Protocol):
    """What a load, which runs on a thread of its own, may ask of the engine."""

    def on_device(self, job: Callable[[], T]) -> T:
        """Run `job` on the device thread, and wait for it."""

    def report(self, stage: str, done: int, total: int) -> None:
        """Raises `Unloaded` if the load was called off."""


class Handle(Protocol):
    """A model's weights and kernels, which outlast its runners. The device thread calls all but `load`."""

    @property
    def weight_bytes(self) -> int:
        """On the device. Before the load it is an estimate."""

    @property
    def costs(self) -> Costs: ...

    @property
    def cache_root(self) -> bytes:
        """Stands for all besides tokens that shapes the contents of its pages."""

    @property
    def sleep_obstacle(self) -> str | None: ...

    @property
    def has_host_copy(self) -> bool: ...

    def load(self, context: LoadContext) -> None: ...

    def start(self, capacity: Capacity) -> Runner: ...

    def sleep(self) -> None:
        """Once its runner is closed. The host's copy stays after a wake, so that the next sleep copies nothing."""

    def wake(self) -> None: ...

    def drop_host_copy(self) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Split(Protocol):
    """A handle whose layers are on several devices. Its `weight_bytes` are those on all."""

    @property
    def shares(self) -> Sequence[Share]: ...


class Backend(Protocol):
    """One device. Every model starts on the first, and the others hold only layers of a split one."""

    name: str
    label: str
    total_bytes: int
    has_own_memory: bool  # apart from the host's
    defaults: Defaults
    launches: Mapping[str, int]  # of forward passes and samplers so far: `graph` and `eager`

    @property
    def others(self) -> Sequence["Backend"]: ...

    def enter_thread(self) -> None:
        """Called once, on the device thread."""

    def open(self, model: ModelInfo, room_bytes: int) -> Handle:
        """Reads no weight, and raises if the model is of a kind that cannot load."""

    def split(self, model: ModelInfo, whole: Handle, sites: Sequence[Site]) -> Handle:
        """`whole` itself, if that is best. Raises with the reason if no split helps."""

    def free_bytes(self, grants: Mapping[str, int]) -> int:
        """Measured on the device thread. Not all that has been granted is in use yet."""

    def release_memory(self, thoroughly: bool) -> None:
        """Called on the device thread when a runner has been dropped, and thoroughly when weights have."""
