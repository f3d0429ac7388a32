"""What the engine reports about itself. The fields of these records are the keys of the status feed's JSON."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from batching.engine.commands import Waiter, model_of
from batching.engine.context import EngineContext
from batching.engine.managed_model import ManagedModel
from batching.engine.model_manager import ModelManager
from batching.engine.model_state import ModelState
from batching.engine.output_collector import OutputCollector
from batching.engine.swap_queue import SwapQueue
from batching.registry.ownership import ADMINS
from batching.types.backend import CountsExperts
from batching.types.caller import Caller
from batching.types.model import ModelInfo

ReportedState = Literal["loaded", "loading", "asleep", "unloaded"]  # a DRAINING model is reported as loaded

_CACHE_PURPOSES = "cache", "windows", "states"
_WORKSPACE_PURPOSES = "workspace", "batch", "adapters", "training"


@dataclass(frozen=True, slots=True)
class ShareStatus:
    """A ShareStatus says what one device holds of a split model."""

    device: str  # its label
    layers: int
    size_bytes: int  # of weights and KV cache


@dataclass(frozen=True, slots=True)
class ExpertStatus:
    """An ExpertStatus describes a model's routed experts in host memory, and their cache on the GPUs."""

    host_bytes: int
    cache_bytes: int  # with the staging buffers
    cached_share: float
    uses: Mapping[str, int]  # since the load: `cached`, `fetched`, and `computed` by the CPU
    hit_rate: float | None


@dataclass(frozen=True, slots=True)
class ModelStatus:
    """A ModelStatus describes one name. Names that share a load have the same state and memory, but own requests."""

    name: str
    state: ReportedState
    context_tokens: int
    running: int
    waiting: int
    stage: str = ""  # of a load
    progress: float = 0.0  # of the whole load, 0 to 1
    weight_bytes: int = 0  # on the devices, or asleep on the host
    cache_bytes: int = 0
    cache_in_use: float = 0.0  # the share of pages that running requests hold
    owner: str | None = None
    split: tuple[ShareStatus, ...] = ()
    experts: ExpertStatus | None = None  # `weight_bytes` leaves these out


@dataclass(frozen=True, slots=True)
class DeviceStatus:
    """A DeviceStatus says how much of one device's memory the models hold."""

    label: str  # gpu0, gpu1 or cpu
    name: str
    total_bytes: int
    weight_bytes: int
    cache_bytes: int
    workspace_bytes: int


@dataclass(frozen=True, slots=True)
class Status:
    """A Status describes the whole engine at one moment."""

    models: tuple[ModelStatus, ...]  # loaded ones first
    devices: tuple[DeviceStatus, ...]  # beside GPUs, the CPU only while it holds layers
    stuck: bool  # a step has taken far longer than any should
    asleep_bytes: int  # weights in host memory
    prompt_cache_bytes: int  # in host memory
    # Since the start:
    generated_tokens: int
    swaps: int  # times that a model was evicted to make room
    preemptions: int
    launches: Mapping[str, int] = field(default_factory=dict)
    draft_tokens: Mapping[str, int] = field(default_factory=dict)  # `accepted` and `rejected`
    lost: bool = False  # the device
    host_expert_bytes: int = 0  # of the models that are awake

    def seen_by(self, caller: Caller) -> "Status":
        visible = tuple(model for model in self.models if caller.may_use(model.name, model.owner))
        return replace(self, models=visible)


class StatusReporter:
    """A StatusReporter reads the engine's live state into a Status."""

    def __init__(self, manager: ModelManager, queue: SwapQueue, context: EngineContext) -> None:
        self._manager = manager
        self._queue = queue
        self._context = context

    def active_models(self) -> list[ModelInfo]:
        """Those that hold memory or have requests, for a report that needs no listing of the registry."""
        models = [managed.model for managed in self._manager.managed_models.values()]
        models += [model_of(waiter) for waiter in self._waiters()]
        by_name = {model.name: model for model in models}
        return list(by_name.values())

    def report(self, models: list[ModelInfo], first_model: str | None) -> Status:
        requests = [waiter for waiter in self._waiters() if isinstance(waiter, OutputCollector)]
        running = Counter(collector.request.model.name for collector in requests if collector.was_admitted)
        waiting = Counter(collector.request.model.name for collector in requests if not collector.was_admitted)
        statuses = [self._model_status(model, running[model.name], waiting[model.name]) for model in models]
        if first_model and all(model.name != first_model for model in models):
            # Only admins see it, as its owner is not known yet.
            statuses.insert(0, ModelStatus(first_model, "loading", 0, 0, 0, stage="Downloading", owner=ADMINS))
        stats = self._context.stats
        awake = [managed for managed in self._manager.managed_models.values() if managed.core]
        return Status(
            models=tuple(statuses),
            devices=self._device_statuses(),
            stuck=any(core.stuck for core in self._manager.cores.values()),
            asleep_bytes=self._manager.grants()["asleep"],
            prompt_cache_bytes=self._context.prompt_store.held_bytes,
            generated_tokens=stats.generated_tokens,
            swaps=stats.swaps,
            preemptions=stats.preemptions,
            launches=dict(self._manager.backends[0].launches),
            draft_tokens={"accepted": stats.accepted_draft_tokens, "rejected": stats.rejected_draft_tokens},
            lost=bool(self._context.device.loss),
            host_expert_bytes=sum(managed.host_expert_bytes for managed in awake),
        )

    def _waiters(self) -> list[Waiter]:
        admitted = [waiter for core in self._manager.cores.values() for waiter in core.waiters]
        return self._queue.waiters + admitted

    def _model_status(self, model: ModelInfo, running: int, waiting: int) -> ModelStatus:
        status = ModelStatus(model.name, "unloaded", model.context_tokens, running, waiting, owner=model.owner)
        managed = self._manager.managed_models.get(model.weights)
        if not managed:
            return status
        if managed.state is ModelState.LOADING:
            assert managed.load
            return replace(status, state="loading", stage=managed.load.stage, progress=managed.load.progress)

        shares = []
        cache_bytes = 0
        for share in managed.shares:
            share_cache_bytes = _sum_of(managed.grants_on(share.device), _CACHE_PURPOSES)
            label = self._manager.backends[share.device].label
            shares.append(ShareStatus(label, len(share.layers), share.weight_bytes + share_cache_bytes))
            cache_bytes += share_cache_bytes
        return replace(
            status,
            state="loaded" if managed.state.is_resident else "asleep",
            weight_bytes=managed.handle.weight_bytes,
            cache_bytes=cache_bytes,
            cache_in_use=_kv_cache_usage(managed),
            split=tuple(shares) if managed.is_split else (),
            experts=_expert_status(managed),
        )

    def _device_statuses(self) -> tuple[DeviceStatus, ...]:
        statuses = []
        for device, backend in enumerate(self._manager.backends):
            grants = self._manager.grants(device)
            if device == 0 or backend.has_own_memory or grants["weights"]:
                status = DeviceStatus(
                    backend.label,
                    backend.name,
                    backend.total_bytes,
                    weight_bytes=grants["weights"] + grants["experts"],
                    cache_bytes=_sum_of(grants, _CACHE_PURPOSES),
                    workspace_bytes=_sum_of(grants, _WORKSPACE_PURPOSES),
                )
                statuses.append(status)
        return tuple(statuses)


def _expert_status(managed: ManagedModel) -> ExpertStatus | None:
    costs = next((share.costs.experts for share in managed.shares if share.costs.experts), None)
    if costs is None:
        return None
    assert isinstance(managed.handle, CountsExperts)
    counts = managed.handle.expert_counts
    slots = managed.core.scheduler.capacity.expert_slots if managed.core else 0
    return ExpertStatus(
        host_bytes=managed.host_expert_bytes,
        cache_bytes=sum(managed.grants_on(share.device).get("experts", 0) for share in managed.shares),
        cached_share=slots / costs.count,
        uses=counts._asdict(),
        hit_rate=counts.cached / sum(counts) if any(counts) else None,
    )


def _kv_cache_usage(managed: ManagedModel) -> float:
    if not managed.core:
        return 0
    pool = managed.core.scheduler.cache.page_managers[0].pool
    return 1 - len(pool.free_slots) / len(pool.ref_counts)


def _sum_of(grants: Mapping[str, int], purposes: tuple[str, ...]) -> int:
    return sum(grants.get(purpose, 0) for purpose in purposes)
