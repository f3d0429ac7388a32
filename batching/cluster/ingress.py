"""The same application as on one machine, with the fleet in the engine's place. It needs no GPU."""

import asyncio
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from batching.api.app import create_app
from batching.api.key_file import Keyring
from batching.cluster.args import Setup
from batching.cluster.fleet import Fleet
from batching.cluster.models import Listing
from batching.cluster.trainer_proxy import Tuning
from batching.text.replies import Replies
from batching.threads import TenantThreads


class Ingress:
    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, setup: Setup, engines: DeploymentHandle[Any], trainer: DeploymentHandle[Any]
    ) -> None:
        setup.start_logging()
        settings, keyring = setup.settings, Keyring(setup.settings)
        asyncio.get_running_loop().set_default_executor(TenantThreads())
        self._listing, self._ready = Listing(setup.registry, setup.flags), asyncio.Event()
        self._fleet = Fleet(self._listing, engines)
        replies = Replies(self._fleet, settings, _preprocess)
        self._tuning = Tuning(self._listing, replies, trainer)
        tuning = self._tuning.routes, self._tuning.progress
        # A replica is not told where Ray's proxy listens, so it guards as if that were loopback.
        self._app = create_app(self._fleet, replies, *tuning, self._ready, settings, keyring, on_loopback=True)
        self._running: asyncio.Task[None] | None = None

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def reconfigure(self, user_config: Any) -> None:
        """Ray calls it before the first request, and again for each change."""
        self._listing.change(user_config)
        self._running = self._running or asyncio.create_task(self._run())

    async def _run(self) -> None:
        await self._listing.settled()
        self._ready.set()
        await asyncio.gather(self._fleet.connect(), self._tuning.run())


def _preprocess(*arguments: Any) -> Any:
    from batching.vision.meta_tower import preprocess  # only now, as it brings torch

    return preprocess(*arguments)
