"""The engine's replicas, as one engine."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from batching.cluster.models import Listing
from batching.cluster.reports import REPORTS
from batching.engine.status import ModelStatus, Status
from batching.errors import BatchingError, QueueFull, Unavailable
from batching.settings import Sampling
from batching.types.caller import current_caller
from batching.types.model import ModelInfo
from batching.types.request import Delta, Request

_LISTING_PATIENCE_S = 0.25


async def stream(method: DeploymentHandle[Any], *arguments: Any) -> AsyncGenerator[Any, None]:
    """What a replica's method yields. Closing the iterator cancels the call."""
    # In the HTTP request's context, its calls would share one id, and Ray's router would mistake one for another.
    response: Any = contextvars.Context().run(method.options(stream=True).remote, *arguments)
    try:
        async for item in response:
            if isinstance(item, BatchingError):
                raise item
            yield item
    except RayActorError:
        raise Unavailable("The replica that had this request has died. Send it again.") from None
    except DeploymentUnavailableError:
        raise Unavailable(f"No replica of `{method.deployment_name}` can start. Ray's log says why.") from None
    except BackPressureError:
        raise QueueFull("Too many requests wait for a replica (max_queued_requests).") from None
    finally:
        response.cancel()


class Fleet:
    first_model: str | None = None

    def __init__(self, listing: Listing, replicas: DeploymentHandle[Any]) -> None:
        self._listing, self._replicas = listing, replicas
        self._listed: list[ModelInfo] = []
        self._refresh: asyncio.Task[list[ModelInfo]] | None = None

    async def connect(self) -> None:
        """Ray makes the router, which gathers the reports, at the first call. This one wakes no replica."""
        await self._broadcast("check_health")

    async def describe(self, name: str | None) -> ModelInfo:
        if name:
            await self._listing.settled(name)
        return _as_served(await self._listing.find(name), REPORTS.states())

    async def models(self) -> list[ModelInfo]:
        self._listed = await self._listing.all()
        return [model for model in self._listed_as_served() if current_caller().may_use(model.name, model.owner)]

    async def status(self) -> Status:
        if not self._refresh or self._refresh.done():
            self._refresh = asyncio.create_task(self.models(), context=contextvars.Context())
        await asyncio.wait([self._refresh], timeout=_LISTING_PATIENCE_S)
        return REPORTS.status(self._listed_as_served())

    async def activity(self) -> Status:
        active = tuple(model for copies in REPORTS.states().values() for model in copies)
        return replace(REPORTS.status([]), models=active)

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        request = replace(request, model=replace(request.model, adapter=None))  # the replica reads that for itself
        return stream(self._replicas.generate, request, self._listing.offer)

    async def load(self, name: str | None) -> None:
        """On the replica that its requests will go to."""
        async with aclosing(self.generate(Request(await self.describe(name), (), Sampling(), 0, 0, frozenset()))) as d:
            async for _ in d:
                pass

    async def sleep(self, name: str | None = None) -> None:
        await self._order("sleep", name)

    async def retire(self, name: str | None) -> None:
        await self._order("retire", name)

    async def unload(self, name: str | None = None) -> None:
        await self._order("unload", name)

    async def _order(self, verb: str, name: str | None) -> None:
        if name is not None and name not in REPORTS.states():
            await self.describe(name)
        await self._broadcast("order", verb, name)

    async def _broadcast(self, method: str, *arguments: Any) -> None:
        """A replica that fails is gone, or about to be, and its models with it."""
        with suppress(DeploymentUnavailableError):  # there are none
            await self._replicas.broadcast(method, *arguments).results_async(return_exceptions=True)

    def _listed_as_served(self) -> list[ModelInfo]:
        states = REPORTS.states()
        loaded = {name for name, copies in states.items() if copies[0].state == "loaded"}
        return sorted((_as_served(model, states) for model in self._listed), key=lambda m: m.name not in loaded)


def _as_served(model: ModelInfo, states: dict[str, list[ModelStatus]]) -> ModelInfo:
    return replace(model, context_tokens=min(each.context_tokens for each in states.get(model.name, [model])))
