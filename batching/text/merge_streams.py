"""Reads several async generators as one, in the order in which their items come."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import TypeVar

T = TypeVar("T")


def merge_streams(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Closing the result closes them all, and so does an error in one. None is read ahead by more than an item."""
    return streams[0] if len(streams) == 1 else _merge(streams)


async def _merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    pending: dict[asyncio.Future[T], AsyncGenerator[T, None]] = {}  # each stream, by the read of its next item
    done: asyncio.Queue[asyncio.Future[T]] = asyncio.Queue()  # asyncio.wait would visit every stream for each item

    def read_next(stream: AsyncGenerator[T, None]) -> None:
        read = asyncio.ensure_future(anext(stream))
        pending[read] = stream
        read.add_done_callback(done.put_nowait)

    try:
        for stream in streams:
            read_next(stream)
        while pending:
            read = await done.get()
            stream = pending.pop(read)
            if isinstance(read.exception(), StopAsyncIteration):
                continue
            item = read.result()
            read_next(stream)
            yield item
    finally:
        for read in pending:
            read.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
