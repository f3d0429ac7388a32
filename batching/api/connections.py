"""Keeps connections that do nothing from using up the server's file descriptors and memory."""

import asyncio
import logging
import sys
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 1 << 16
_RESERVED_FILES = 128  # for weights, the prompt cache, logs and the like
_FILES_PER_CONNECTION = 2  # its request may fetch an image, or store an upload
_MIN_TIMEOUT_S = 1.0


def allowed_connections(wanted: int, may_raise_limit: bool) -> int:
    """As many of the wanted connections as the limit on open files allows."""
    if sys.platform == "win32":
        return wanted
    import resource

    needed_files = _RESERVED_FILES + _FILES_PER_CONNECTION * wanted

    def capped(limit: int) -> int:
        return needed_files if limit == resource.RLIM_INFINITY else min(limit, needed_files)

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = capped(soft_limit)
    if may_raise_limit and files < capped(hard_limit):
        with suppress(OSError, ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (capped(hard_limit), hard_limit))
            files = capped(hard_limit)
    allowed = max(files - _RESERVED_FILES, files // 2) // _FILES_PER_CONNECTION
    if allowed < wanted:
        log.info("The limit of %d open files (ulimit -n) allows %d connections.", files, allowed)
    return min(allowed, wanted)


class IdleConnections:
    """IdleConnections are those that can be closed to make room, each group with the longest silent first."""

    def __init__(self, max_connections: int, timeout_s: float) -> None:
        self.max_connections = max_connections
        self.timeout_s = max(timeout_s, _MIN_TIMEOUT_S)
        self.unfinished: OrderedDict[Connection, None] = OrderedDict()  # they have yet to send a whole request
        self.kept_alive: OrderedDict[Connection, None] = OrderedDict()

    def remove(self, connection: "Connection") -> None:
        self.unfinished.pop(connection, None)
        self.kept_alive.pop(connection, None)

    def first_to_close(self) -> "Connection":
        """A few unfinished requests are ordinary: they are on their way. The new connection is always one of them."""
        if len(self.unfinished) <= self.max_connections // 8:
            for connection in self.kept_alive:
                if not connection.transport.get_write_buffer_size():
                    return connection
        return next(iter(self.unfinished))


class Connection(HttpToolsProtocol):
    """A Connection is uvicorn's HTTP connection, which alone would wait for ever and take headers of any size."""

    def __init__(self, idle: IdleConnections, **uvicorn_options: Any) -> None:
        super().__init__(**uvicorn_options)
        self._idle = idle
        self._deadline: asyncio.TimerHandle | None = None
        self._unparsed_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle.unfinished[self] = None
        self._wait_for_client(self._idle.timeout_s)
        if len(self.connections) > self._idle.max_connections:
            self._idle.first_to_close()._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._untrack()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._untrack()
        super().handle_websocket_upgrade()

    def data_received(self, data: bytes) -> None:
        if self in self._idle.kept_alive:
            del self._idle.kept_alive[self]
            self._idle.unfinished[self] = None
            self._wait_for_client(self._idle.timeout_s)
        elif self in self._idle.unfinished:
            self._idle.unfinished.move_to_end(self)
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are larger than {_MAX_HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        self._stop_waiting()  # the application times the body, and answers in the route's dialect
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle and not self.cycle.response_complete:
            self._idle.remove(self)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # otherwise the client has sent its next request already
            self._idle.remove(self)
            self._idle.kept_alive[self] = None
            self._wait_for_client(self.timeout_keep_alive + self._idle.timeout_s)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait_for_client(self._idle.timeout_s + _MIN_TIMEOUT_S)  # the application notices first, and logs it

    def resume_writing(self) -> None:
        super().resume_writing()
        if not (self.transport.is_closing() or self.cycle.response_complete):
            self._stop_waiting()

    def _wait_for_client(self, timeout_s: float) -> None:
        self._stop_waiting()
        unsent_bytes = self.transport.get_write_buffer_size()
        self._deadline = self.loop.call_later(timeout_s, self._time_out, unsent_bytes)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _time_out(self, earlier_unsent_bytes: int) -> None:
        if 0 < self.transport.get_write_buffer_size() < earlier_unsent_bytes:  # it is reading, if slowly
            self._wait_for_client(self._idle.timeout_s)
        else:
            self._drop()

    def _drop(self) -> None:
        """`close` would wait until the client has read all that was written."""
        self._untrack()
        self.connections.discard(self)
        self.transport.abort()

    def _untrack(self) -> None:
        self._stop_waiting()
        self._idle.remove(self)
