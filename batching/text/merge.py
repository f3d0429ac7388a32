"""Reads several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from batching.types.backend import T


def merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Closing the result closes them all, and so does an error in one. None is read ahead by more than an item."""
    return streams[0] if len(streams) == 1 else _merge(streams)


async def _merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    reads: dict[asyncio.Future[T], AsyncGenerator[T, None]] = {}
    done: asyncio.Queue[asyncio.Future[T]] = asyncio.Queue()  # asyncio.wait would visit every stream for each item

    def read_next(stream: AsyncGenerator[T, None]) -> None:
        reads[read := asyncio.ensure_future(anext(stream))] = stream
        read.add_done_callback(done.put_nowait)

    try:
        for stream in streams:
            read_next(stream)
        while reads:
            stream = reads.pop(read := await done.get())
            if not isinstance(read.exception(), StopAsyncIteration):
                item = read.result()
                read_next(stream)
                yield item
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
