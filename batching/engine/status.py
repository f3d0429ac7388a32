"""What the engine reports about itself."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from batching.engine.core import Shared
from batching.engine.model_manager import ModelManager
from batching.engine.output_collector import OutputCollector
from batching.registry.ownership import ADMINS
from batching.types.backend import Backend
from batching.types.caller import Caller
from batching.types.model import ModelInfo

State = Literal["loaded", "loading", "asleep", "unloaded"]


@dataclass(frozen=True, slots=True)
class ShareStatus:
    device: str  # its label
    layers: int
    size_bytes: int  # of weights and cache


@dataclass(frozen=True, slots=True)
class ModelStatus:
    """Names that share one load report the same state and memory, but each counts its own requests."""

    name: str
    state: State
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


@dataclass(frozen=True, slots=True)
class DeviceStatus:
    label: str  # gpu0, gpu1 or cpu
    name: str
    total_bytes: int
    weight_bytes: int
    cache_bytes: int
    workspace_bytes: int


@dataclass(frozen=True, slots=True)
class Status:
    models: tuple[ModelStatus, ...]  # loaded ones first
    devices: tuple[DeviceStatus, ...]  # beside GPUs, the CPU only while it holds layers
    stuck: bool  # a step has taken far longer than any should
    asleep_bytes: int  # weights in host memory
    prompt_cache_bytes: int  # in host memory
    # Since the start:
    generated_tokens: int
    swaps: int  # times that a model left the device to make room
    preemptions: int
    launches: Mapping[str, int] = field(default_factory=dict)
    guesses: Mapping[str, int] = field(default_factory=dict)  # drafted tokens: `accepted` and `rejected`
    lost: bool = False  # the device

    def seen_by(self, caller: Caller) -> "Status":
        return replace(self, models=tuple(model for model in self.models if caller.may_use(model.name, model.owner)))


def active_models(waiting: list[OutputCollector], model_manager: ModelManager) -> list[ModelInfo]:
    """Those that hold memory or have requests, for a report that needs no listing of the registry."""
    channels = [*waiting, *(channel for core in model_manager.cores.values() for channel in core.channels)]
    models = [loaded_model.model for loaded_model in model_manager.loaded_models.values()]
    models += [model_manager.load.model] if model_manager.load else []
    models += [channel.request.model for channel in channels]
    return list({model.name: model for model in models}.values())


def report(
    models: list[ModelInfo],
    first: str | None,
    waiting: list[OutputCollector],
    model_manager: ModelManager,
    backend: Backend,
    shared: Shared,
) -> Status:
    cores, grants, load = model_manager.cores.values(), model_manager.grants(), model_manager.load
    channels = [*waiting, *(channel for core in cores for channel in core.channels)]
    counts = Counter((each.request.model.name, each.has_begun) for each in channels if each.request.max_tokens != 0)

    def of(model: ModelInfo) -> ModelStatus:
        running, waiting = counts[model.name, True], counts[model.name, False]
        plain = ModelStatus(model.name, "unloaded", model.context_tokens, running, waiting, owner=model.owner)
        if load and load.model.weights == model.weights:
            return replace(plain, state="loading", stage=load.stage, progress=load.progress)
        if not (loaded_model := model_manager.loaded_models.get(model.weights)):
            return plain
        pool = loaded_model.core.scheduler.cache.tables[0].pool if loaded_model.core else None
        caches = [_cache_bytes(loaded_model.grants_on(share.device)) for share in loaded_model.shares]
        split = (
            ShareStatus(model_manager.backends[share.device].label, len(share.layers), share.weight_bytes + cache_bytes)
            for share, cache_bytes in zip(loaded_model.shares, caches, strict=True)
        )
        return replace(
            plain,
            state="loaded" if loaded_model.grants else "asleep",
            weight_bytes=loaded_model.handle.weight_bytes,
            cache_bytes=sum(caches),
            split=tuple(split) if loaded_model.is_split else (),
            cache_in_use=1 - len(pool.free) / len(pool.users) if pool else 0,
        )

    listed = tuple(map(of, models))
    if first and all(model.name != first for model in models):
        # Whose it is, is not known yet.
        listed = (ModelStatus(first, "loading", 0, 0, 0, "Downloading", owner=ADMINS), *listed)
    devices = (
        _device_status(each, held)
        for device, each in enumerate(model_manager.backends)
        if (held := model_manager.grants(device))["weights"] or each.has_own_memory or not device
    )
    return Status(
        listed,
        tuple(devices),
        any(core.stuck for core in cores),
        *(grants["asleep"], shared.store.held_bytes, shared.generated_tokens, model_manager.swaps, shared.preemptions),
        *(dict(backend.launches), dict(shared.guesses), bool(shared.device.loss)),
    )


def _device_status(backend: Backend, grants: Counter[str]) -> DeviceStatus:
    workspace_bytes = grants["workspace"] + grants["batch"] + grants["adapters"] + grants["training"]
    sizes = backend.total_bytes, grants["weights"], _cache_bytes(grants), workspace_bytes
    return DeviceStatus(backend.label, backend.name, *sizes)


def _cache_bytes(grants: Mapping[str, int]) -> int:
    return sum(grants.get(purpose, 0) for purpose in ("cache", "windows", "states"))
