"""The replicas that hold a device: those that generate, and the one that trains."""

import asyncio
import gc
import sys
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.types import Message, Scope

from batching.api.app import tuning_routes, unguarded_app
from batching.api.openai.fine_tuning import parse_chat
from batching.cluster.args import Setup
from batching.cluster.models import Offered
from batching.cluster.reports import Report
from batching.engine.engine import Engine
from batching.errors import BatchingError, Unavailable
from batching.finetune.jobs import Jobs
from batching.metrics.status_feed import INTERVAL_S
from batching.server.service import open_backend
from batching.text.replies import Replies
from batching.types.caller import Caller, acting_as
from batching.types.request import Delta, Request

Progress = list[tuple[str, dict[str, Any]]]  # of jobs, each with its tenant


class _Host:
    """Only the ingress calls these classes, and it has checked the caller's key."""

    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]  # Ray awaits it
        setup.start_logging()
        # As in the command: see cli/server.py.
        sys.setswitchinterval(1e-4)
        gc.set_threshold(20_000)
        self._models = Offered(setup.registry, setup.flags)
        self._backend = await asyncio.to_thread(open_backend, setup.settings)
        self._engine = Engine(self._models, self._backend, setup.settings, owns_process=True)
        self._stack = AsyncExitStack()
        await self._stack.enter_async_context(self._engine.running())

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps raising here."""
        if self._engine.refusal or (await self._engine.activity()).stuck:
            raise Unavailable(self._engine.refusal or "A step is stuck.")

    async def __del__(self) -> None:
        if hasattr(self, "_stack"):
            await self._stack.aclose()


class Replica(_Host):
    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]
        await super().__init__(setup)
        self._asked = Counter[str]()

    async def generate(self, request: Request, offer: bytes) -> AsyncGenerator[Delta | BatchingError, None]:
        """An error is sent as a value, since Ray would put a traceback into its message."""
        name, base = request.model.name, request.model.parent or request.model.name
        self._asked[base] += 1
        try:
            self._models.take(offer)
            await self._models.fetch(name)
            request = replace(request, model=await self._engine.describe(name))  # with this machine's paths
            async with aclosing(self._engine.generate(request)) as deltas:
                async for delta in deltas:
                    yield delta
        except BatchingError as error:
            yield error
        finally:
            self._asked -= Counter([base])

    async def order(self, verb: str, name: str | None) -> None:
        with suppress(BatchingError):  # this replica may never have seen the model
            await getattr(self._engine, verb)(name)

    async def record_routing_stats(self) -> dict[str, Report]:
        return {"report": Report.of(await self._engine.status(), self._asked)}


class Trainer(_Host):
    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]
        from batching.finetune.training.backend import TorchTraining

        await super().__init__(setup)
        replies = Replies(self._engine, setup.settings)
        self._jobs = Jobs(self._models, self._engine, replies, self._backend, TorchTraining(), parse_chat)
        self._app, self._has_started = unguarded_app(tuning_routes(self._jobs)), False

    async def answer(
        self, scope: Scope, body: bytes, caller: Caller, token: Path, offer: bytes
    ) -> AsyncGenerator[Message | BatchingError, None]:
        """An HTTP request, with the response as ASGI's messages. `token` is a file that the ingress has just made."""
        if not await asyncio.to_thread(token.exists):
            yield BatchingError(f"Fine-tuning needs all machines to share {token.parent}. See `registry` in args.")
            return
        await self._take(offer)
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message](1)
        incoming.put_nowait({"type": "http.request", "body": body})
        with acting_as(caller):
            task = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        try:
            while True:
                yield (message := await outgoing.get())
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    break
            await task
        finally:
            task.cancel()

    async def follow(self, offer: bytes) -> AsyncGenerator[Progress, None]:
        """Until no job is left. Ray takes a replica for idle unless a call such as this is open."""
        await self._take(offer)
        while True:
            is_done = not any(journal.job.is_active for journal in self._jobs.visible())
            yield [(self._jobs.get(each["id"]).job.tenant, each) for each in self._jobs.progress()]
            if is_done:
                return
            await asyncio.sleep(INTERVAL_S)

    async def _take(self, offer: bytes) -> None:
        self._models.take(offer)
        if not self._has_started:  # only now, as unfinished jobs need their models
            self._has_started = True
            await self._stack.enter_async_context(self._jobs.running())
