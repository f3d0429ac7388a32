"""The interfaces through which the engine drives devices, models and their runners, without importing torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from batching.types.memory import Capacity, DeviceDefaults, DeviceShare, DeviceSpace, ExpertCounts, MemoryCosts
from batching.types.model import Adapter, ModelInfo
from batching.types.step import StepPlan, StepResult

T = TypeVar("T")


class Runner(Protocol):
    """A Runner owns a model's KV cache, buffers and graphs, and runs its steps. Only the device thread calls it."""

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

    def forward(self, plan: StepPlan) -> None:
        """Launch the forward pass of the plan's prefills, decodes and draft tokens."""

    def sample(self, plan: StepPlan) -> None:
        """Launch sampling from the logits of that pass."""

    def collect(self) -> StepResult:
        """Wait for the oldest step. This is the one point where the host waits for the device."""

    def close(self) -> None:
        """Give back all memory."""


@runtime_checkable
class SupportsLoRA(Protocol):
    """This is a runner that has slots for adapters."""

    def read_adapter(self, adapter: Adapter) -> Callable[[Sequence[int]], None]:
        """On any thread. What it returns puts the adapter into those slots, on the device thread."""


@runtime_checkable
class SupportsGraphCapture(Protocol):
    """This is a runner that can use idle time to capture the CUDA graphs of steps that have not come yet."""

    @property
    def has_graphs_to_capture(self) -> bool:
        """On any thread."""

    def capture_next(self) -> None:
        """Called with no step in flight. It takes about as long as one eager step and its capture."""


class LoadContext(Protocol):
    """A LoadContext is what a load, which runs on a thread of its own, may ask of the engine."""

    def on_device(self, job: Callable[[], T]) -> T:
        """Run `job` on the device thread, and wait for it."""

    def report(self, stage: str, done: int, total: int) -> None:
        """Raises `Unloaded` if the load was called off."""


class Model(Protocol):
    """A Model owns weights and kernels, which outlast its runners. The device thread calls all but `load`."""

    @property
    def weight_bytes(self) -> int:
        """On the device. Before the load it is an estimate."""

    @property
    def costs(self) -> MemoryCosts: ...

    @property
    def cache_root(self) -> bytes:
        """The hash that its prefix cache starts from. It covers all besides tokens that shapes a page's content."""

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
class PipelineParallel(Protocol):
    """This is a model whose weights are on several devices. Its `weight_bytes` are those on all."""

    @property
    def shares(self) -> Sequence[DeviceShare]: ...


@runtime_checkable
class CountsExperts(Protocol):
    """This is a model that can keep its routed experts in host memory."""

    @property
    def expert_counts(self) -> ExpertCounts:
        """Since its load. On any thread."""


class Backend(Protocol):
    """A Backend is one device. Every model starts on the first, and the others hold only parts of a split one."""

    name: str
    label: str
    total_bytes: int
    has_own_memory: bool  # apart from the host's
    defaults: DeviceDefaults
    launches: Mapping[str, int]  # of forward passes and samplers so far: `graph` and `eager`

    @property
    def others(self) -> Sequence["Backend"]: ...

    def enter_thread(self) -> None:
        """Called once, on the device thread."""

    def open(self, model: ModelInfo, room_bytes: int) -> Model:
        """Reads no weight, and raises if the model is of a kind that cannot load."""

    def split(self, model: ModelInfo, whole: Model, sites: Sequence[DeviceSpace], host_bytes: int) -> Model:
        """`whole` itself, if that is best. `host_bytes` are free for experts. Raises if no split helps."""

    def free_bytes(self, grants: Mapping[str, int]) -> int:
        """Measured on the device thread. Not all that has been granted is in use yet."""

    def release_memory(self, thoroughly: bool) -> None:
        """Called on the device thread when a runner has been dropped, and thoroughly when weights have."""
