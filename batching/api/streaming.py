"""Responses that generate while they are sent, streamed or whole, and abort when the client disconnects."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batching.api.json_io import json_response
from batching.errors import BatchingError

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 10.0
SSE = "text/event-stream"


class DeferredJSONResponse(Response):
    """A DeferredJSONResponse produces its body only while the client is still connected."""

    def __init__(self, produce: Callable[[], Awaitable[Any]]) -> None:
        super().__init__()
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            response = json_response(await self._produce())
            await response(scope, receive, send)

        await run_until_disconnect(respond(), receive)
        if self.background:
            await self.background()


class EventStreamResponse(Response):
    """An EventStreamResponse sends frames as they come, and a keep-alive when none has come for a while.

    The headers wait for the first frame or keep-alive, so an error before that gets its own status.
    """

    def __init__(
        self,
        frames: AsyncGenerator[str, None],
        error_frame: Callable[[Exception], str],
        keep_alive_frame: Callable[[], str] = lambda: ": keep-alive\n\n",
        media_type: str = SSE,
    ) -> None:
        super().__init__()
        self._frames = frames
        self._error_frame = error_frame
        self._keep_alive_frame = keep_alive_frame
        self._content_type = media_type.encode()
        self._has_sent_headers = False
        self._last_sent_at = asyncio.get_running_loop().time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await run_until_disconnect(self._stream(send), receive)
        if self.background:
            await self.background()

    async def _stream(self, send: Send) -> None:
        keep_alive = asyncio.create_task(self._keep_alive(send))
        last_frame = ""
        try:
            async with aclosing(self._frames):
                async for frame in self._frames:
                    await self._send_frame(send, frame)
        except Exception as error:
            if not self._has_sent_headers:
                raise
            if not isinstance(error, BatchingError):
                log.exception("A stream failed.")
            last_frame = self._error_frame(error)
        finally:
            keep_alive.cancel()
        await self._send_frame(send, last_frame, more_body=False)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            wait_s = self._last_sent_at + KEEP_ALIVE_S - asyncio.get_running_loop().time()
            if wait_s > 0:
                await asyncio.sleep(wait_s)
            else:
                await self._send_frame(send, self._keep_alive_frame())

    async def _send_frame(self, send: Send, frame: str, more_body: bool = True) -> None:
        self._last_sent_at = asyncio.get_running_loop().time()
        if not self._has_sent_headers:
            self._has_sent_headers = True
            headers = [
                (b"content-type", self._content_type),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": frame.encode(), "more_body": more_body})


async def run_until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `work` to its end, or cancels it when the client disconnects."""

    async def wait_for_disconnect() -> None:
        while True:
            message = await receive()
            if message["type"] in ("http.disconnect", "websocket.disconnect"):
                return

    work_task = asyncio.create_task(work)
    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work_task.cancel()
        disconnect_task.cancel()
        await asyncio.wait([work_task, disconnect_task])
    if not work_task.cancelled():
        work_task.result()
