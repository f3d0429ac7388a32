"""Hands files and fine-tuning jobs to the trainer, and keeps it alive while it has work."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers

from batching.cluster.fleet import stream
from batching.cluster.models import Listing
from batching.cluster.replica import Progress
from batching.finetune.store import store_folder, stored_jobs
from batching.text.replies import Replies
from batching.types.caller import current_caller

log = logging.getLogger(__name__)

_RETRY_S = 5
_SCOPE = "type", "method", "scheme", "path", "query_string", "headers"


class Tuning:
    def __init__(self, listing: Listing, replies: Replies, trainer: DeploymentHandle[Any]) -> None:
        self._listing, self._replies, self._trainer = listing, replies, trainer
        self._progress: Progress = []
        self._may_have_jobs = asyncio.Event()
        self._uploading = defaultdict[str, asyncio.Lock](asyncio.Lock)  # by tenant
        self.routes = APIRouter(include_in_schema=False)
        for path in ("/v1/files", "/v1/files/{rest:path}", "/v1/fine_tuning/{rest:path}"):
            self.routes.add_api_route(path, self._forward, methods=["GET", "POST", "DELETE"])

    def progress(self) -> list[dict[str, Any]]:
        return [job for tenant, job in self._progress if current_caller().may_see(tenant)]

    async def run(self) -> None:
        """If the trainer dies, the next call waits for its successor, which goes on from the jobs' saved state."""
        stored = await asyncio.to_thread(stored_jobs, store_folder(self._listing.registry))
        if any(job.is_active for job in stored):
            self._may_have_jobs.set()
        while await self._may_have_jobs.wait():
            self._may_have_jobs.clear()
            try:
                await self._listing.settled()
                async for self._progress in stream(self._trainer.follow, self._listing.offer):  # noqa: B020
                    pass
            except Exception as error:
                log.warning("Fine-tuning waits for a new trainer. %s", error)
                self._may_have_jobs.set()
                await asyncio.sleep(_RETRY_S)

    async def _forward(self, request: Request) -> Response:
        """An upload crosses Ray whole, so a tenant's uploads wait unread for the one that is in memory."""
        if request.method == "POST" and request.scope["path"].rstrip("/") == "/v1/files":
            async with self._uploading[current_caller().tenant]:
                return await self._ask_trainer(request)
        return await self._ask_trainer(request)

    async def _ask_trainer(self, request: Request) -> Response:
        scope, body = {key: request.scope[key] for key in _SCOPE}, await request.body()
        (folder := self._listing.registry.parent).mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=folder, prefix=".shared-") as token:
            asked = scope, body, current_caller(), Path(token.name), self._listing.offer
            messages = stream(self._trainer.answer, *asked)
            try:
                start = await self._replies.in_time(anext(messages))
            finally:
                if request.method == "POST":
                    self._may_have_jobs.set()

        async def chunks() -> AsyncIterator[bytes]:
            async with aclosing(messages):
                async for message in messages:
                    yield message.get("body", b"")

        return StreamingResponse(chunks(), start["status"], Headers(raw=start["headers"]))
