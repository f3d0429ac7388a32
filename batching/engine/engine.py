"""The inference loop. It owns all scheduling state, so nothing here needs a lock."""

import asyncio
import dataclasses
import gc
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from batching.engine.channel import Channel
from batching.engine.load import Load
from batching.engine.resident import Resident
from batching.errors import BatchingError, ModelError, Unloaded
from batching.records import Backend, Delta, ModelInfo, Request, T, Weights
from batching.registry.catalog import Catalog
from batching.settings import Sampling

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, catalog: Catalog, backend: Backend, stream_interval_s: float) -> None:
        self.resident: Resident | None = None
        self.first_model = catalog.first_name
        self._catalog = catalog
        self._backend = backend
        self._interval_s = stream_interval_s
        self._device_thread = ThreadPoolExecutor(1, "device", initializer=backend.enter_thread)
        # Requests that no scheduler has yet, oldest first.
        self._queue: OrderedDict[Channel, None] = OrderedDict()
        self._load: Load | None = None
        self._unloaded: asyncio.Event | None = None  # set while an unload is asked for
        self._wake = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Start the loop. Its task ends by itself only through a bug."""
        task = asyncio.create_task(self._run())
        try:
            yield task
        finally:
            if self._load:
                self._load.called_off = True
            task.cancel()
            await asyncio.wait([task])
            await self._evict()
            self._device_thread.shutdown()

    async def describe(self, name: str | None) -> ModelInfo:
        return self._as_served(await self._catalog.find(name))

    async def models(self) -> list[ModelInfo]:
        """Loaded models first."""
        return sorted(map(self._as_served, await self._catalog.all()), key=lambda m: not self._holds(m.weights))

    async def load(self, name: str) -> None:
        """In its turn, as a request for no tokens."""
        async for _ in self.generate(Request(await self.describe(name), (), Sampling(), 0, 0, frozenset())):
            pass

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        channel = Channel(request, self._interval_s)
        self._queue[channel] = None
        self._wake.set()
        try:
            while True:
                yield (delta := await channel.read())
                if delta.finish:
                    return
        finally:
            self._queue.pop(channel, None)
            if self.resident:
                self.resident.remove(channel)

    async def unload(self) -> None:
        """End all requests, call off a load in progress, and wait until the memory is free."""
        for channel in [*self._queue, *(self.resident.sequences if self.resident else ())]:
            if channel.started:
                channel.finish("canceled")
            else:
                channel.fail(Unloaded("The model was unloaded while the request waited. Send it again."))
            if self.resident:
                self.resident.remove(channel)
        self._queue.clear()
        self._catalog.turn_away_waiting()
        if self._load:
            self._load.called_off = True
        unloaded = self._unloaded = self._unloaded or asyncio.Event()
        self._wake.set()
        await unloaded.wait()

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            # Behind a request for another model, even those for this one wait, or that request could starve.
            while self.resident and self._queue and not self._unloaded and self._holds(self._next_model().weights):
                self.resident.add(self._queue.popitem(last=False)[0])
            if self.resident and not self.resident.scheduler.idle:
                await self._step(self.resident)
            elif self._unloaded:
                await self._evict()
                self._unloaded.set()
                self._unloaded = None
            elif self._queue:
                await self._serve_next_model()
            else:
                await self._wake.wait()

    async def _step(self, resident: Resident) -> None:
        try:
            await resident.step()
        except Exception as error:
            # The device's buffers are in an unknown state; the next request loads the model afresh.
            log.exception("A step failed, so the model is unloaded.")
            for channel in resident.sequences:
                channel.fail(ModelError(f"The model failed while running: {error}"))
            await self._evict()

    async def _serve_next_model(self) -> None:
        """Load it, and start all that wait for it, wherever they are in the queue."""
        model, failure = self._next_model(), None
        try:
            await self._swap(model)
        except Unloaded:
            return
        except BatchingError as error:
            failure = error
        if self._unloaded:
            return
        for channel in [channel for channel in self._queue if channel.request.model.weights == model.weights]:
            del self._queue[channel]
            if failure:
                channel.fail(failure)
            elif self.resident:
                self.resident.add(channel)

    async def _swap(self, model: ModelInfo) -> None:
        began = time.monotonic()
        self._load = load = Load(model, self._device_thread)
        try:
            await asyncio.to_thread(self._backend.inspect, model)  # a refusal leaves the loaded model in place
            await self._evict()
            log.info("Loading %s from %s", model.name, model.weights.path)
            runner = await asyncio.to_thread(load.run, self._backend)
        except Exception as error:
            log.warning("Loading %s ended: %s", model.name, error, exc_info=not isinstance(error, BatchingError))
            # A new error, as this one's traceback holds the weights that were loaded so far.
            failure = (Unloaded if load.called_off else ModelError)(f"Cannot load {model.name}: {error}")
        else:
            self.resident = Resident(model.weights, runner, self._device_thread)
            gc.freeze()  # a full collection would pause every stream
            log.info("Loaded %s in %.1f s", model.name, time.monotonic() - began)
            return
        finally:
            self._load = None
        await self._on_device(self._backend.release_memory)
        raise failure

    async def _evict(self) -> None:
        if self.resident:
            runner, self.resident = self.resident.runner, None
            gc.unfreeze()
            await self._on_device(runner.close)
            await self._on_device(self._backend.release_memory)

    async def _on_device(self, job: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._device_thread.submit(job))

    def _next_model(self) -> ModelInfo:
        return next(iter(self._queue)).request.model

    def _holds(self, weights: Weights) -> bool:
        return self.resident is not None and self.resident.weights == weights

    def _as_served(self, model: ModelInfo) -> ModelInfo:
        if self.resident and self._holds(model.weights):
            return dataclasses.replace(model, context_tokens=self.resident.runner.capacity.context_tokens)
        return model
