"""What the engine reports about itself."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from batching.engine.core import Shared
from batching.engine.model_manager import Housing
from batching.engine.output_collector import Channel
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
    devices: tuple[DeviceStatus, ...]  # beside cards, the CPU only while it holds layers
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


def active_models(waiting: list[Channel], housing: Housing) -> list[ModelInfo]:
    """Those that hold memory or have requests, for a report that needs no listing of the registry."""
    channels = [*waiting, *(channel for resident in housing.residents.values() for channel in resident.channels)]
    models = [lodger.model for lodger in housing.lodgers.values()]
    models += [housing.load.model] if housing.load else []
    models += [channel.request.model for channel in channels]
    return list({model.name: model for model in models}.values())


def report(
    models: list[ModelInfo],
    first: str | None,
    waiting: list[Channel],
    housing: Housing,
    backend: Backend,
    shared: Shared,
) -> Status:
    residents, grants, load = housing.residents.values(), housing.grants(), housing.load
    channels = [*waiting, *(channel for resident in residents for channel in resident.channels)]
    counts = Counter((each.request.model.name, each.has_begun) for each in channels if each.request.max_tokens != 0)

    def of(model: ModelInfo) -> ModelStatus:
        running, waiting = counts[model.name, True], counts[model.name, False]
        plain = ModelStatus(model.name, "unloaded", model.context_tokens, running, waiting, owner=model.owner)
        if load and load.model.weights == model.weights:
            return replace(plain, state="loading", stage=load.stage, progress=load.progress)
        if not (lodger := housing.lodgers.get(model.weights)):
            return plain
        pool = lodger.resident.scheduler.cache.tables[0].pool if lodger.resident else None
        caches = [_cache_bytes(lodger.grants_on(share.device)) for share in lodger.shares]
        split = (
            ShareStatus(housing.backends[share.device].label, len(share.layers), share.weight_bytes + cache_bytes)
            for share, cache_bytes in zip(lodger.shares, caches, strict=True)
        )
        return replace(
            plain,
            state="loaded" if lodger.grants else "asleep",
            weight_bytes=lodger.handle.weight_bytes,
            cache_bytes=sum(caches),
            split=tuple(split) if lodger.is_split else (),
            cache_in_use=1 - len(pool.free) / len(pool.users) if pool else 0,
        )

    listed = tuple(map(of, models))
    if first and all(model.name != first for model in models):
        # Whose it is, is not known yet.
        listed = (ModelStatus(first, "loading", 0, 0, 0, "Downloading", owner=ADMINS), *listed)
    devices = (
        _device_status(each, held)
        for device, each in enumerate(housing.backends)
        if (held := housing.grants(device))["weights"] or each.has_own_memory or not device
    )
    return Status(
        listed,
        tuple(devices),
        any(resident.stuck for resident in residents),
        *(grants["asleep"], shared.store.held_bytes, shared.generated_tokens, housing.swaps, shared.preemptions),
        *(dict(backend.launches), dict(shared.guesses), bool(shared.device.loss)),
    )


def _device_status(backend: Backend, grants: Counter[str]) -> DeviceStatus:
    workspace_bytes = grants["workspace"] + grants["batch"] + grants["adapters"] + grants["training"]
    sizes = backend.total_bytes, grants["weights"], _cache_bytes(grants), workspace_bytes
    return DeviceStatus(backend.label, backend.name, *sizes)


def _cache_bytes(grants: Mapping[str, int]) -> int:
    return sum(grants.get(purpose, 0) for purpose in ("cache", "windows", "states"))
