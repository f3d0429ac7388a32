"""The status page and its feed, the metrics and the health check."""

import asyncio
import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import APIRouter, FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.staticfiles import StaticFiles

from batching.api.engine_protocol import Serving
from batching.api.key_file import Keyring
from batching.api.responses import json_response, while_connected
from batching.metrics.prometheus import Metrics
from batching.metrics.request_log import RequestLog
from batching.metrics.status_feed import Feed, JobsProgress, health
from batching.registry.paths import STATIC
from batching.types.caller import current_caller

mimetypes.add_type("text/javascript", ".js")  # Windows may call it text/plain, which browsers will not run
_PAGE_HEADERS = {"cache-control": "no-cache", "content-security-policy": "default-src 'self'"}


def watch_routes(
    engine: Serving, requests: RequestLog, ready: asyncio.Event, jobs: JobsProgress, keyring: Keyring
) -> APIRouter:
    feed = Feed(engine.status, engine.activity, requests, ready, jobs)
    metrics, files = Metrics(), StaticFiles(directory=STATIC)
    requests.readers.append(metrics.count)

    @asynccontextmanager
    async def sampling(app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(feed.run())
        yield
        task.cancel()

    router = APIRouter(tags=["Watching"], lifespan=sampling)

    @router.get("/health", responses={503: {"description": "Loading, stuck, without its device or its key file."}})
    async def check_health() -> Response:
        status = (await engine.status()).seen_by(current_caller())
        state = "locked" if keyring.locks_tenants_out() else health(status, ready)
        body = {"status": state, "models": {model.name: model.state for model in status.models}}
        return json_response(body, 200 if state == "ready" else 503)

    @router.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(metrics.render(await engine.status()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.websocket("/ws/status")
    async def follow_status(socket: WebSocket) -> None:
        await socket.accept("batching" if "batching" in socket.scope["subprotocols"] else None)
        with suppress(WebSocketDisconnect):
            await while_connected(feed.follow(socket.send_text), socket.receive)

    @router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)  # Ollama's commands start with a HEAD
    @router.get("/static/{path:path}", include_in_schema=False)
    async def page(request: Request) -> Response:
        response = await files.get_response(request.path_params.get("path", "index.html"), request.scope)
        response.headers.update(_PAGE_HEADERS)
        return response

    return router
