"""Reads several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from batching.records import T


def merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Closing the result closes them all, and so does an error in one. None is read ahead by more than an item."""
    return streams[0] if len(streams) == 1 else _merge(streams)


async def _merge(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    reads = {asyncio.ensure_future(anext(stream)): stream for stream in streams}
    try:
        while reads:
            await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for read in [read for read in reads if read.done()]:
                stream = reads.pop(read)
                if not isinstance(read.exception(), StopAsyncIteration):
                    item = read.result()
                    reads[asyncio.ensure_future(anext(stream))] = stream
                    yield item
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
