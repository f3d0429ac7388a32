"""Bounds what a client can make the server hold: by sending too much, by not sending, or by not reading."""

import asyncio
import codecs
import json
import logging
from collections.abc import Awaitable
from contextlib import closing
from itertools import accumulate

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batching.api.error_response import refusal
from batching.budget import MIB, Budget, Claim
from batching.errors import BatchingError, TimedOut
from batching.settings import Limits, ServerSettings
from batching.text.watchdog import Watchdog
from batching.types.caller import current_caller

log = logging.getLogger(__name__)

UPLOAD_PATHS = {"/v1/files"}  # their routes read the body themselves, as it comes
_SLICE_BYTES = 1 << 16
# A body stays in memory as bytes, parsed, and validated.
_COPIES, _BYTES_A_VALUE, _BYTES_A_STRING = 3, 48, 160
_TENANT_SHARE_OF_CONNECTIONS = 7 / 8
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def taking_bodies(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    memory = Budget(int(settings.max_body_memory * MIB), "memory for bodies", "--max-body-memory")

    async def take(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        with memory.claim(current_caller().tenant) as claim:
            exchange = _Exchange(scope, receive, send, settings, claim)
            try:
                await exchange.begin()
            except (HTTPException, BatchingError) as error:
                await refusal(scope, error)(scope, receive, send)
            except ClientDisconnect:
                pass
            else:
                await app(scope, exchange.receive, exchange.send)

    return take


class _Exchange:
    """An exchange passes on one request's body and its response's, and counts the memory that they take."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: ServerSettings, claim: Claim) -> None:
        self._scope, self._receive, self._send, self._settings, self._claim = scope, receive, send, settings, claim
        self._is_upload = scope["path"].rstrip("/") in UPLOAD_PATHS
        self._received_bytes, self._is_complete = 0, False
        self._unread: list[Message] = []

    async def begin(self) -> None:
        """Reads all of a JSON body, and none of an upload."""
        headers = MutableHeaders(scope=self._scope)
        declared_bytes = int(headers.get("content-length", 0))
        self._check_size(declared_bytes)
        if not self._is_upload:
            headers["content-type"] = "application/json"  # `curl -d` without a header calls its JSON a form
            self._claim.check(_COPIES * declared_bytes)
            self._unread.append({"type": "http.request", "body": await self._read_json()})

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        if self._is_complete:  # only the client's leaving is still to come
            return await self._receive()
        patience_s = self._settings.timeout if self._is_upload else None  # a JSON body is timed as a whole
        try:
            async with asyncio.timeout(patience_s):
                message = await self._receive()
        except TimeoutError:  # FastAPI's form parser lets no other kind of error through
            raise HTTPException(408, self._lateness(), {"Connection": "close"}) from None
        size_bytes = len(message.get("body", b""))
        self._received_bytes += size_bytes
        self._is_complete = not message.get("more_body")
        self._check_size(self._received_bytes)
        if not self._is_upload:  # as it comes, so that a client cannot reserve memory by announcing a body
            self._claim.take(_COPIES * size_bytes)
        return message

    def send(self, message: Message) -> Awaitable[None]:
        return self._send_in_slices(message) if len(message.get("body", b"")) > MIB else self._send(message)

    async def _send_in_slices(self, message: Message) -> None:
        """The transport would take it all at once, and hold it uncounted for a client that does not read."""
        body = message["body"]
        self._claim.add(len(body))
        for start in range(0, len(body), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            more = end < len(body) or message.get("more_body", False)
            await self._send({**message, "body": body[start:end], "more_body": more})
        self._claim.add(-len(body))

    async def _read_json(self) -> bytes:
        try:
            async with asyncio.timeout(self._settings.timeout):
                body = await Request(self._scope, self.receive).body()
        except TimeoutError:
            raise TimedOut(self._lateness()) from None
        shape, decoder = _Shape(self._settings), codecs.getincrementaldecoder(json.detect_encoding(body))("replace")
        for start in range(0, len(body), _SLICE_BYTES):
            if start:
                await asyncio.sleep(0)
            shape.feed(decoder.decode(body[start : start + _SLICE_BYTES]).encode())
        self._claim.take(shape.parsed_bytes)
        return body

    def _check_size(self, size_bytes: int) -> None:
        settings = self._settings
        mib, flag = (settings.max_upload_size, "upload") if self._is_upload else (settings.max_body_size, "body")
        if size_bytes > mib * MIB:
            raise HTTPException(413, f"The body is larger than {mib:g} MiB (--max-{flag}-size).")

    def _lateness(self) -> str:
        return f"The body did not arrive within {self._settings.timeout:g} s (--timeout)."


class _Shape:
    """Measures JSON without parsing it. Parsing and validating hold up every stream, for a time that these bound."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._in_string, self._escape = limits, False, b""
        self._depth = self._values = self._strings = 0

    @property
    def parsed_bytes(self) -> int:
        """Besides the characters of its strings."""
        return _BYTES_A_VALUE * self._values + _BYTES_A_STRING * self._strings

    def feed(self, text: bytes) -> None:
        text = (self._escape + text).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * text.endswith(b"\\")
        runs = text.translate(None, _NOT_STRUCTURE).split(b'"')
        marks = b"".join(runs[self._in_string :: 2])
        self._in_string ^= len(runs) % 2 == 0
        depths = list(accumulate(map(_DEPTH_STEPS.__getitem__, marks.translate(None, b",")), initial=self._depth))
        self._depth = depths[-1]
        self._values += marks.count(b",")
        self._strings += sum(map(marks.count, b"[{")) + (len(runs) - self._in_string) // 2
        self._limits.check("max_json_depth", max(depths), "levels of nesting")
        self._limits.check("max_json_values", self._values + 1, "values")
        self._limits.check("max_json_strings", self._strings, "strings, objects and lists")


def sharing_connections(app: ASGIApp, most_connections: int) -> ASGIApp:
    """A connection whose request is being answered is never closed to make room, so no tenant may have them all."""
    connections = Budget(most_connections, "connections", "--max-connections", _TENANT_SHARE_OF_CONNECTIONS)

    async def share(scope: Scope, receive: Receive, send: Send) -> None:
        # An upload can still be closed while it arrives.
        if scope["type"] == "lifespan" or scope["path"].rstrip("/") in {"/health", *UPLOAD_PATHS}:
            return await app(scope, receive, send)
        with connections.claim(current_caller().tenant) as claim:
            try:
                claim.take(1)
            except BatchingError as error:
                await refusal(scope, error)(scope, receive, send)
            else:
                await app(scope, receive, send)

    return share


def dropping_stalled_readers(app: ASGIApp, timeout_s: float) -> ASGIApp:
    async def watch(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(None) as deadline:
                with closing(Watchdog(timeout_s, lambda: deadline.reschedule(0))) as watchdog:
                    await app(scope, receive, lambda message: watchdog.watch(send(message)))
        except TimeoutError:
            if not deadline.expired():
                raise
            log.warning("A client of %r read nothing for %g s (--timeout), and is dropped.", scope["path"], timeout_s)

    return watch
