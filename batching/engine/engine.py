"""Gives each request to its model, and decides which model is next. The event loop owns all state, so nothing locks."""

import asyncio
import contextvars
import dataclasses
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import psutil

from batching.budget import request_memory
from batching.engine.core import Shared
from batching.engine.device_thread import DeviceThread
from batching.engine.memory_lease import MemoryLeaseManager
from batching.engine.model_manager import ModelManager
from batching.engine.output_collector import OutputCollector
from batching.engine.status import Status, active_models, report
from batching.engine.swap_queue import SwapQueue, Wanted
from batching.errors import BatchingError, DeviceLost, ModelError, Unavailable, Unloaded
from batching.memory.eviction import EvictionPolicy
from batching.memory.ledger import GIB
from batching.registry.catalog import Catalog
from batching.registry.paths import expand
from batching.scheduling.kv_cache.disk_cache import DiskCache
from batching.scheduling.kv_cache.prompt_store import PromptStore
from batching.settings import Sampling, ServerSettings
from batching.types.backend import Backend
from batching.types.caller import current_caller
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import Delta, Request

log = logging.getLogger(__name__)

_TICK_S = 0.1  # how often the clock is looked at while something waits for it
_LISTING_PATIENCE_S = 0.25


@dataclass(slots=True)
class _Order:
    sleep: bool
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Engine:
    def __init__(
        self, catalog: Catalog, backend: Backend, settings: ServerSettings, owns_process: bool = False
    ) -> None:
        self.first_model = catalog.first_name
        self._catalog, self._backend, self._settings = catalog, backend, settings
        self.catalog = catalog
        self.backend = backend
        self.loop: asyncio.AbstractEventLoop | None = None  # while it runs; other threads post their calls there
        self._wake = asyncio.Event()
        host_bytes = psutil.virtual_memory().total
        disk = DiskCache(expand(settings.cache_dir), int(settings.cache_dir_size * GIB)) if settings.cache_dir else None
        store = PromptStore(_bytes(settings.prompt_cache_memory, min(8 * GIB, host_bytes // 8)), disk)
        self._shared = Shared(DeviceThread(backend), store, time.monotonic, self._wake.set, self._enqueue, owns_process)
        self.prompt_store = store
        self._shared.speculates = settings.speculation == "ngram"
        sleep_bytes = _bytes(settings.sleep_memory, host_bytes // 2)
        self.model_manager = ModelManager(backend, self._shared, settings.max_loaded_models, sleep_bytes)
        self.request_memory = request_memory(settings)
        self.queue = SwapQueue(settings.swap_timeout, self._wake.set)
        self.lease_manager = MemoryLeaseManager(
            self.model_manager, self._shared.device, settings.swap_wait, self._wake.set
        )
        self._orders: dict[ModelKey, _Order] = {}  # to leave the device
        self._draining: set[ModelKey] = set()  # these admit nothing
        self.refusal: str | None = None
        self._listed: list[ModelInfo] = []
        self._listing: asyncio.Task[list[ModelInfo]] | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Start the loop. Its task ends by itself only through a bug or a lost device."""
        self.loop = asyncio.get_running_loop()
        task = asyncio.create_task(self._run())
        try:
            yield task
        finally:
            unloading = asyncio.create_task(self.unload())
            await asyncio.wait([task, unloading], return_when=asyncio.FIRST_COMPLETED)
            for each in (task, unloading):
                each.cancel()
            await asyncio.gather(task, unloading, return_exceptions=True)
            self._shared.device.shutdown()
            self._shared.store.close()

    async def describe(self, name: str | None) -> ModelInfo:
        return self._as_served(await self._catalog.find(name))

    async def models(self) -> list[ModelInfo]:
        """Those that the caller may use, loaded ones first."""
        self._listed = await self._catalog.all()
        return [model for model in self._listed_as_served() if current_caller().may_use(model.name, model.owner)]

    async def status(self) -> Status:
        """Always quick: while the files are slow to list, it reports on the models that were listed last."""
        if not self._listing or self._listing.done():
            self._listing = asyncio.create_task(self.models(), context=contextvars.Context())  # as the server
        await asyncio.wait([self._listing], timeout=_LISTING_PATIENCE_S)
        models = self._listed_as_served()
        return report(models, self.first_model, self.queue.channels, self.model_manager, self._backend, self._shared)

    async def activity(self) -> Status:
        """As `status`, of only the models that hold memory or have requests. It reads no file."""
        waiting = self.queue.channels
        return report(
            active_models(waiting, self.model_manager), None, waiting, self.model_manager, self._backend, self._shared
        )

    async def load(self, name: str | None) -> None:
        """In its turn, as a request for no tokens."""
        async for _ in self.generate(Request(await self.describe(name), (), Sampling(), 0, 0, frozenset())):
            pass

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        memory, weights = self.request_memory.claim(request.tenant), request.model.weights
        channel = OutputCollector(request, self._settings.stream_interval, memory)
        core = self.model_manager.cores.get(weights)
        if self.refusal:
            raise Unavailable(self.refusal)
        if core and not (core.broken or weights in self._draining or weights in self.queue.wanted):
            core.add(channel)
        else:
            self._enqueue(channel)
        try:
            while True:
                yield (delta := await channel.read())
                if delta.finish:
                    return
        finally:
            memory.release()
            self.queue.remove(channel)
            if core := self.model_manager.cores.get(weights):
                core.remove(channel)

    async def sleep(self, name: str | None = None) -> None:
        """Once its running requests have ended. Without a name, all models."""
        await self._order(await self._named(name), sleep=True)

    async def retire(self, name: str | None) -> None:
        """Unload it once its running requests have ended."""
        await self._order(await self._named(name), sleep=False)

    async def unload(self, name: str | None = None) -> None:
        """End its requests, call off its load, and wait until its memory is free. Without a name, all models."""
        chosen = await self._named(name)
        if name is None:
            self._catalog.turn_away_waiting()
        for weights in chosen:
            core = self.model_manager.cores.get(weights)
            for channel in [*self.queue.take(weights), *(core.channels if core else ())]:
                if channel.started:
                    channel.finish("canceled")
                else:
                    channel.fail(Unloaded("The model was unloaded while the request waited. Send it again."))
                if core:
                    core.remove(channel)
            if self.model_manager.load and self.model_manager.load.model.weights == weights:
                self.model_manager.load.called_off = True
        await self._order(chosen, sleep=False)

    def refuse(self, reason: str) -> None:
        """Fail every request, and all that are still to come."""
        self.refusal = self.refusal or reason
        self._catalog.turn_away_waiting()
        for weights in list(self.queue.wanted):
            self.queue.fail(weights, Unavailable(reason))
        for core in self.model_manager.cores.values():
            for channel in core.channels:
                channel.fail(Unavailable(reason))
                core.remove(channel)

    def _enqueue(self, channel: OutputCollector) -> None:
        self.queue.add(channel, self._shared.clock())

    async def _named(self, name: str | None) -> set[ModelKey]:
        if name is not None:
            # A model may have been loaded under that name before the registry changed.
            earlier = {
                weights
                for weights, loaded_model in self.model_manager.loaded_models.items()
                if loaded_model.model.name == name
            }
            try:
                return earlier | {(await self._catalog.find(name)).weights}
            except BatchingError:
                if not earlier:
                    raise
                return earlier
        return {
            *self.model_manager.loaded_models,
            *self.queue.wanted,
            *([self.model_manager.load.model.weights] if self.model_manager.load else []),
        }

    async def _order(self, chosen: set[ModelKey], sleep: bool) -> None:
        self._shared.device.check()
        orders = [self._orders.setdefault(weights, _Order(sleep)) for weights in chosen]
        self._draining |= chosen
        self._wake.set()
        for order in orders:
            order.sleep &= sleep
        for order in orders:
            await order.done.wait()
        self._shared.device.check()

    def _hand_over(self, weights: ModelKey) -> None:
        for channel in self.queue.take(weights):
            self.model_manager.cores[weights].add(channel)

    async def _run(self) -> None:
        try:
            await self._keep_moving()
        except Exception as error:
            self.refuse(str(error) if isinstance(error, DeviceLost) else f"The server has failed: {error!r}")
            for order in self._orders.values():
                order.done.set()
            raise

    async def _keep_moving(self) -> None:
        while True:
            self._wake.clear()
            self._shared.device.check()
            if await self._move():
                for wanted in self.queue.wanted.values():
                    wanted.loaded_model = None
            elif not self._wake.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_S if self.queue.wanted or self._settings.idle_timeout else None):
                        await self._wake.wait()

    async def _move(self) -> bool:
        """Make the most urgent move that is possible now, if there is one."""
        model_manager, cores, idle_s = self.model_manager, self.model_manager.cores, self._settings.idle_timeout
        wait_s = self._settings.swap_wait
        absent = (each for weights, each in self.queue.wanted.items() if weights not in cores)
        wanted = min(absent, key=lambda each: each.since + each.patience_s(wait_s), default=None)
        for weights, core in cores.items():
            if core.out_of_memory:
                await model_manager.shrink(weights)
                return True
            if core.broken:
                self._orders.setdefault(weights, _Order(sleep=False)).sleep = False
            elif model_manager.loaded_models[weights].recall:  # a job trains on it
                continue
            elif core.idle and idle_s and self._shared.clock() - core.active_at >= idle_s:
                self._orders.setdefault(weights, _Order(sleep=True))

        placement = model_manager.placement(wanted.loaded_model) if wanted and wanted.loaded_model else None
        if lending := None if wanted else self.lease_manager.placement():
            placement = lending
        in_the_way = {weights: cores[weights] for weights in (placement.involved if placement else ())}
        all_idle = all(core.idle for core in in_the_way.values())
        # A model that has just come in gets its own turn, however long the next one has waited.
        since = max([wanted.since if wanted else 0, *(core.ready_at for core in in_the_way.values())])
        is_due = all_idle or lending or (wanted and self._shared.clock() - since >= wanted.patience_s(wait_s))
        self._drain(*(in_the_way if is_due else ()))
        for core in in_the_way.values() if is_due and wanted and not wanted.is_background else ():
            core.interrupt_background()
        self._pause_overdue_replies()

        for weights, order in self._orders.items():
            if weights not in cores or cores[weights].idle:
                while weights in model_manager.loaded_models and (
                    model_manager.loaded_models[weights].grants or not order.sleep
                ):
                    await model_manager.move_out(weights, order.sleep)
                self._orders.pop(weights).done.set()
                return True
        # A model that is leaving for good goes first, so that the newcomer gets its memory.
        if wanted and all_idle and all(order.sleep for order in self._orders.values()):
            return await self._bring_in(wanted, placement)
        if lending and all_idle:
            await self.lease_manager.grant(lending)
            return True
        if not (wanted or lending) and len(cores) == 1:
            [(weights, core)] = cores.items()
            loaded_model = model_manager.loaded_models[weights]
            # Its neighbours have left, or it ran out of memory long ago.
            if (
                loaded_model.is_shrunk
                and core.idle
                and not loaded_model.recall
                and self._shared.clock() >= loaded_model.frugal_until
            ):
                self._draining.add(weights)
                await model_manager.resize(weights, None)
                return True
        return False

    def _drain(self, *in_the_way: ModelKey) -> None:
        """Those, and all that are to leave, stop admitting. The others take their requests."""
        self._draining = {*self._orders, *in_the_way}
        for weights, core in self.model_manager.cores.items():
            if weights not in self._draining and not core.broken:
                self._hand_over(weights)
            elif weights not in self._orders or self._orders[weights].sleep:  # or they would only load it again
                for channel in core.recall():
                    self._enqueue(channel)

    def _pause_overdue_replies(self) -> None:
        """A model that admits nothing makes requests wait only for a bounded time, however long its replies are."""
        for weights, core in self.model_manager.cores.items():
            if core.broken or weights not in self._draining or not self.queue.wanted:
                core.grace_began = None
            elif core.pause_overdue_replies(self._settings.swap_grace) and weights in self._orders:
                self._orders[weights].sleep = True  # they need these weights, whose files may be gone

    async def _bring_in(self, wanted: Wanted, placement: EvictionPolicy[ModelKey] | None) -> bool:
        """It is first considered, and moves in at a later call, if nothing has changed by then."""
        model, failure = wanted.model, None
        # New files would be read under the old ones' name, and get their prompt cache.
        if model.weights not in self.model_manager.loaded_models and await self._files_changed(model):
            changed = Unloaded(f"The files of {model.name} changed while the request waited. Send it again.")
            self.queue.fail(model.weights, changed)
        if self.queue.wanted.get(model.weights) is not wanted:
            return True
        try:
            if wanted.loaded_model and placement:
                await self.model_manager.move_in(wanted.loaded_model, placement, on_room=self._drain)
            else:
                await self._retire_outdated()
                wanted.loaded_model = await self.model_manager.consider(model)
                self._wake.set()
                return False
        except Unloaded:
            return True
        except Exception as error:
            self._shared.device.check()
            if not placement:
                log.warning("%s is refused: %s", model.name, error, exc_info=not isinstance(error, BatchingError))
            failure = ModelError(str(error) if placement else f"Cannot load {model.name}: {error}")
        order = self._orders.get(model.weights)
        if failure:
            self.queue.fail(model.weights, failure)
        elif not order or order.sleep:  # before the next in line can push it out again
            self._hand_over(model.weights)
        return True

    def _listed_as_served(self) -> list[ModelInfo]:
        return sorted(map(self._as_served, self._listed), key=lambda m: m.weights not in self.model_manager.cores)

    async def _retire_outdated(self) -> None:
        """Order out the models whose name now stands for other files or settings, or for nothing."""
        for weights, loaded_model in list(self.model_manager.loaded_models.items()):
            if weights not in self.queue.wanted and await self._current(loaded_model.model) != weights:
                self._orders.setdefault(weights, _Order(sleep=False)).sleep = False

    async def _files_changed(self, model: ModelInfo) -> bool:
        current = await self._current(model)
        return current is not None and current.path == model.weights.path and current.stamp != model.weights.stamp

    async def _current(self, model: ModelInfo) -> ModelKey | None:
        with suppress(BatchingError):
            return (await self._catalog.find(model.name)).weights
        return None

    def _as_served(self, model: ModelInfo) -> ModelInfo:
        loaded_model = self.model_manager.loaded_models.get(model.weights)
        return dataclasses.replace(model, context_tokens=loaded_model.context_tokens) if loaded_model else model


def _bytes(gib: float | None, default_bytes: int) -> int:
    return default_bytes if gib is None else int(gib * GIB)
