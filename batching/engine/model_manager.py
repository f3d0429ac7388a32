"""Where each model is, on the device or asleep on the host, and the moves between. One move happens at a time."""

import asyncio
import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import psutil

from batching.distributed.pipeline.partition import fits_whole
from batching.engine.core import EngineCore, Shared
from batching.engine.load import Load
from batching.errors import BatchingError, ModelError, Unloaded
from batching.memory.eviction import EvictionPolicy, Occupant, place
from batching.memory.ledger import GIB, Ledger, footprint, in_step, least_bytes, size_shares
from batching.scheduling.scheduler import MOST_SHRINKS
from batching.types.backend import Backend, Model, PipelineParallel
from batching.types.memory import Capacity, DeviceShare, DeviceSpace
from batching.types.model import ModelInfo, ModelKey
from batching.types.step import PAGE_TOKENS

log = logging.getLogger(__name__)

_FRUGAL_S = 600


@dataclass(slots=True, eq=False)
class LoadedModel:
    model: ModelInfo
    handle: Model
    is_read: bool = False
    context_tokens: int = 0  # what it is to advertise, or last did
    least_bytes: int = 0  # for a cache that holds that context
    grants: dict[str, int] = field(default_factory=dict)  # on the first device
    core: EngineCore | None = None
    is_shrunk: bool = False
    recall: Callable[[bool], Awaitable[None]] | None = None  # of a training job's loan; the flag means a swap
    shrinks: int = 0  # for steps that ran out of memory
    frugal_until: float = -math.inf

    @property
    def shares(self) -> Sequence[DeviceShare]:
        handle = self.handle
        return (
            handle.shares
            if isinstance(handle, PipelineParallel)
            else [DeviceShare(0, range(0), handle.weight_bytes, handle.costs)]
        )

    @property
    def is_split(self) -> bool:
        return len(self.shares) > 1

    def grants_on(self, device: int) -> dict[str, int]:
        if not (device and self.grants):
            return self.grants
        for share in (each for each in self.shares if each.device == device):
            pools = footprint(self.core.scheduler.capacity, share.costs) if self.core else {}
            return {"weights": share.weight_bytes} | pools
        return {}

    @property
    def held_bytes(self) -> int:
        return sum(self.grants.values())

    @property
    def cache_bytes(self) -> int:
        return self.held_bytes - self.grants.get("weights", 0) - self.grants.get("training", 0)


class ModelManager:
    def __init__(self, backend: Backend, shared: Shared, most_models: int, sleep_bytes: int) -> None:
        self.loaded_models: dict[ModelKey, LoadedModel] = {}  # the sleeping ones fell asleep in this order
        self.load: Load | None = None
        self.swaps = 0
        self._backend, self._shared, self._device = backend, shared, shared.device
        self.backends = [backend, *backend.others]
        self._most_models, self._sleep_bytes = most_models, sleep_bytes
        self._free_bytes = 0  # as last measured

    @property
    def cores(self) -> dict[ModelKey, EngineCore]:
        return {weights: loaded_model.core for weights, loaded_model in self.loaded_models.items() if loaded_model.core}

    def grants(self, device: int = 0) -> Counter[str]:
        """On a device by purpose, and on the host as `asleep`."""
        total = sum(
            (Counter(loaded_model.grants_on(device)) for loaded_model in self.loaded_models.values()), Counter[str]()
        )
        total["asleep"] = sum(
            loaded_model.handle.weight_bytes for loaded_model in self.loaded_models.values() if not loaded_model.grants
        )
        return total

    async def consider(self, model: ModelInfo) -> LoadedModel:
        """Raises, with no weight read and no other model moved, if it cannot load or would not fit even alone."""
        loaded_model, unsplit = self.loaded_models.get(model.weights), ""
        site = await self._site(0, vacated=True, sparing=loaded_model)
        if not loaded_model:
            handle = await asyncio.to_thread(self._backend.open, model, site.free_bytes)
            if self._backend.others and not fits_whole(model, handle.weight_bytes, handle.costs, site):
                sites = [await self._site(device, vacated=True) for device in range(len(self.backends))]
                try:
                    handle = await asyncio.to_thread(self._backend.split, model, handle, sites)
                except ModelError as error:
                    unsplit = f" {error}"
            loaded_model = LoadedModel(model, handle)
        # A second measurement would wait behind the steps in flight again.
        sites = await self._sites(loaded_model, vacated=True) if loaded_model.is_split else [site]
        try:
            self._promise(loaded_model, size_shares(model, loaded_model.shares, sites, alone=True), sites)
        except ModelError as error:
            raise ModelError(f"{error}{unsplit}") from None
        return loaded_model

    def placement(self, newcomer: LoadedModel) -> EvictionPolicy[ModelKey]:
        """Idle models leave first, by last use. Busy ones go by arrival, an order that holds while one drains.

        Only the first device is shared. A split model has the others to itself.
        """
        ranked = sorted(
            self.cores.items(), key=lambda each: (0, each[1].active_at) if each[1].idle else (1, each[1].ready_at)
        )
        rivals = [weights for weights, _ in ranked if newcomer.is_split and self.loaded_models[weights].is_split]
        occupants = [
            Occupant(weights, each.held_bytes, max(0, each.cache_bytes - each.least_bytes))
            for weights, _ in ranked
            if weights not in rivals and (each := self.loaded_models[weights])
        ]
        free_bytes = self._free_bytes + sum(self.loaded_models[weights].held_bytes for weights in rivals)
        found = place(newcomer.shares[0].weight_bytes + newcomer.least_bytes, free_bytes, occupants, self._most_models)
        return replace(found, leaving=rivals + found.leaving)

    async def move_in(
        self, newcomer: LoadedModel, placement: EvictionPolicy[ModelKey], on_room: Callable[[], None]
    ) -> None:
        """The models that `placement` involves must be idle until `on_room` is called."""
        name, began, was_read = newcomer.model.name, time.monotonic(), newcomer.is_read
        turns = len({share.layers for share in newcomer.shares})  # GPUs that share layers load at once
        self.load = load = Load(newcomer.model, self._device, self._shared.owns_process, turns)
        try:
            for weights in placement.leaving:
                self.swaps += 1
                await self.move_out(weights, sleep=True, sparing=newcomer)
            for weights, given_bytes in placement.shrinking.items():
                await self.resize(weights, self.loaded_models[weights].cache_bytes - given_bytes, newcomer)
            on_room()
            await self._bring(newcomer, load)
        except Exception as error:
            log.warning("Loading %s ended: %s", name, error, exc_info=not isinstance(error, BatchingError))
            # A new error, as this one's traceback holds the weights that were loaded so far.
            failure = (Unloaded if load.called_off else ModelError)(f"Cannot load {name}: {error}")
        else:
            log.info("%s %s in %.2f s", "Woke" if was_read else "Loaded", name, time.monotonic() - began)
            return
        finally:
            self.load = None
        self.loaded_models[newcomer.model.weights] = newcomer
        await self.move_out(newcomer.model.weights, sleep=was_read and not load.called_off)
        raise failure

    async def move_out(self, weights: ModelKey, sleep: bool, sparing: LoadedModel | None = None) -> None:
        loaded_model, name = self.loaded_models[weights], self.loaded_models[weights].model.name
        if loaded_model.recall:
            await loaded_model.recall(sparing is not None)
        sleep = sleep and not (loaded_model.core and loaded_model.core.broken)
        await self._stop(loaded_model)
        if sleep and loaded_model.grants:
            if obstacle := await self._put_to_sleep(loaded_model, sparing):
                log.warning("%s is unloaded instead of put to sleep: %s.", name, obstacle)
            sleep = not obstacle
        loaded_model.grants = {}
        del self.loaded_models[weights]
        if sleep:
            self.loaded_models[weights] = loaded_model
        else:
            if self._shared.owns_process:
                gc.unfreeze()
            await self._device.run(loaded_model.handle.close)
        await self._device.run(partial(self._backend.release_memory, thoroughly=not sleep))
        log.info("%s is %s.", name, "asleep" if sleep else "unloaded")

    async def resize(self, weights: ModelKey, cache_bytes: int | None, sparing: LoadedModel | None = None) -> None:
        """Rebuild its pools, in that much or in all that is free. Its prompt cache comes back from the store."""
        loaded_model = self.loaded_models[weights]
        await self._stop(loaded_model)
        await self._device.run(partial(self._backend.release_memory, thoroughly=False))
        try:
            await self._start(loaded_model, cache_bytes)
        except Exception as error:  # another program took the memory
            log.warning("%s cannot stay loaded: %s", loaded_model.model.name, error)
        if not loaded_model.core:
            await self.move_out(weights, sleep=True, sparing=sparing)

    async def shrink(self, weights: ModelKey) -> None:
        """After a step ran out of memory."""
        loaded_model = self.loaded_models[weights]
        loaded_model.shrinks, loaded_model.frugal_until = (
            min(MOST_SHRINKS, loaded_model.shrinks + 1),
            self._shared.clock() + _FRUGAL_S,
        )
        log.warning("SLOW PATH: for now, %s has smaller steps and a smaller cache.", loaded_model.model.name)
        await self.resize(weights, max(loaded_model.least_bytes, loaded_model.cache_bytes * 7 // 8))

    async def _bring(self, loaded_model: LoadedModel, load: Load) -> None:
        model, handle = loaded_model.model, loaded_model.handle
        if host_bytes := self._on_host_bytes(loaded_model):
            await self._trim_host(
                loaded_model, wanted_bytes=loaded_model.least_bytes + host_bytes * (not loaded_model.is_read)
            )
        # A game may have taken memory while the other models drained.
        for share, site in zip(loaded_model.shares, await self._sites(loaded_model), strict=True):
            Ledger(site.name, site.free_bytes).grant("weights", share.weight_bytes, "Close other programs that use it.")
        if loaded_model.is_read:
            load.stage, loaded_model.grants = "Waking", {"weights": loaded_model.shares[0].weight_bytes}
            await self._device.run(handle.wake)
        else:
            log.info("Loading %s from %s", model.name, model.weights.path)
            await asyncio.to_thread(load.run, handle)
            if self._shared.owns_process:
                gc.freeze()  # a full collection would pause every stream
        loaded_model.is_read, loaded_model.grants = True, {"weights": loaded_model.shares[0].weight_bytes}
        self.loaded_models[model.weights] = loaded_model
        # What it would have alone, now that the weights' true size is known.
        sites = await self._sites(loaded_model, vacated=True)
        self._promise(loaded_model, size_shares(model, loaded_model.shares, sites), sites)
        await self._start(loaded_model, None)
        await self._trim_host(loaded_model)

    async def _start(self, loaded_model: LoadedModel, cache_bytes: int | None) -> None:
        model, handle, sites = loaded_model.model, loaded_model.handle, await self._sites(loaded_model)
        if cache_bytes:
            sites[0] = replace(sites[0], free_bytes=min(sites[0].free_bytes, cache_bytes))
        is_alone = not (cache_bytes or self.cores or loaded_model.is_shrunk)
        promised = None if is_alone or sites[0].free_bytes < loaded_model.least_bytes else loaded_model.context_tokens
        capacity = replace(size_shares(model, loaded_model.shares, sites, promised), speculates=self._shared.speculates)
        runner = await self._device.run(partial(handle.start, capacity))
        loaded_model.grants |= footprint(capacity, handle.costs)
        loaded_model.shrinks *= self._shared.clock() < loaded_model.frugal_until
        loaded_model.is_shrunk = bool(
            loaded_model.shrinks or (self._backend.has_own_memory and (cache_bytes or self.cores))
        )
        loaded_model.core = EngineCore(runner, handle.cache_root, self._shared, loaded_model.shrinks)
        self._promise(loaded_model, capacity, sites)
        if capacity.context_tokens < model.context_tokens:
            log.warning("The context of %s shrinks from %d tokens, to fit in memory.", model.name, model.context_tokens)
        uses = [
            ", ".join(f"{purpose} {size / GIB:.2f}" for purpose, size in loaded_model.grants_on(share.device).items())
            + " GiB"
            + f" on {self.backends[share.device].label}" * loaded_model.is_split
            for share in loaded_model.shares
        ]
        log.info(
            "%s: a context of %d tokens, up to %d requests at once, a cache of %d tokens. Memory: %s",
            *(model.name, capacity.context_tokens, capacity.rows, capacity.pages * PAGE_TOKENS),
            "; ".join(uses),
        )

    async def _stop(self, loaded_model: LoadedModel) -> None:
        if core := loaded_model.core:
            loaded_model.core = None
            await core.close()
            loaded_model.grants = {
                purpose: size for purpose, size in loaded_model.grants.items() if purpose in ("weights", "training")
            }

    def _promise(self, loaded_model: LoadedModel, capacity: Capacity, sites: Sequence[DeviceSpace]) -> None:
        loaded_model.context_tokens = capacity.context_tokens
        loaded_model.least_bytes = least_bytes(
            loaded_model.model, loaded_model.handle.costs, in_step(sites)[0].defaults, capacity
        )

    async def _sites(self, loaded_model: LoadedModel, vacated: bool = False) -> list[DeviceSpace]:
        return [await self._site(share.device, vacated, loaded_model) for share in loaded_model.shares]

    async def _site(self, device: int, vacated: bool, sparing: LoadedModel | None = None) -> DeviceSpace:
        """With what is free now or, if `vacated`, would be without the other models."""
        backend, free_bytes = self.backends[device], await self.measure(device)
        if vacated:
            free_bytes += sum(
                sum(e.grants_on(device).values()) for e in self.loaded_models.values() if e is not sparing
            )
        return DeviceSpace(backend.name, backend.has_own_memory, backend.defaults, free_bytes)

    def _on_host_bytes(self, loaded_model: LoadedModel) -> int:
        return sum(
            share.weight_bytes for share in loaded_model.shares if not self.backends[share.device].has_own_memory
        )

    async def _put_to_sleep(self, loaded_model: LoadedModel, sparing: LoadedModel | None) -> str | None:
        """Returns what stood in the way."""
        handle = loaded_model.handle
        if handle.sleep_obstacle:
            return handle.sleep_obstacle
        if handle.weight_bytes > self._sleep_bytes:
            return f"its weights take {handle.weight_bytes / GIB:.2f} GiB, which is more than --sleep-memory"
        copy_bytes = 0 if handle.has_host_copy else handle.weight_bytes - self._on_host_bytes(loaded_model)
        if not await self._trim_host(sparing, falling_asleep=loaded_model, wanted_bytes=copy_bytes):
            return f"the host does not have {copy_bytes / GIB:.2f} GiB free"
        try:
            await self._device.run(handle.sleep)
        except Exception as error:
            return str(error)
        return None

    async def _trim_host(
        self, sparing: LoadedModel | None, falling_asleep: LoadedModel | None = None, wanted_bytes: int = 0
    ) -> bool:
        """Keep to the budget and make `wanted_bytes` free: the copies of loaded models go first, then sleeping ones."""
        while True:
            # One that is about to wake does not count, or two that take turns would push each other out.
            counted = [
                each
                for each in self.loaded_models.values()
                if each is falling_asleep or (each.handle.has_host_copy if each.grants else each is not sparing)
            ]
            has_room = not wanted_bytes or psutil.virtual_memory().available > wanted_bytes * 9 // 8
            candidates = sorted((each for each in counted if each is not falling_asleep), key=lambda e: not e.grants)
            if not candidates or (has_room and sum(each.handle.weight_bytes for each in counted) <= self._sleep_bytes):
                return has_room
            if candidates[0].grants:
                await self._device.run(candidates[0].handle.drop_host_copy)
            else:
                await self.move_out(candidates[0].model.weights, sleep=False)

    async def release_memory(self) -> None:
        await self._device.run(partial(self._backend.release_memory, thoroughly=True))

    async def measure(self, device: int = 0) -> int:
        free_bytes = await self._device.run(partial(self.backends[device].free_bytes, self.grants(device)))
        if not device:
            self._free_bytes = free_bytes
        return free_bytes
