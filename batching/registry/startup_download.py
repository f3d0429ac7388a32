"""The download of a Hugging Face id that --model names."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from batching.errors import Unloaded
from batching.registry import hub
from batching.registry.downloads import Check


class StartupDownload:
    """A StartupDownload fetches one model, once, for all the requests that wait for it."""

    def __init__(self, name: str, check: Check, on_done: Callable[[Path], None]) -> None:
        self._name = name
        self._check = check
        self._on_done = on_done
        self._task: asyncio.Task[None] | None = None
        self._waits_aborted: asyncio.Future[None] | None = None

    async def wait(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._download())
        if self._waits_aborted is None:
            self._waits_aborted = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._task, self._waits_aborted], return_when=asyncio.FIRST_COMPLETED)
        if not self._task.done():
            raise Unloaded(f"/unload came while {self._name} was downloading. Send the request again.")
        self._task.result()

    def abort_waits(self) -> None:
        """The download goes on, since it cannot be stopped and the next request will want it."""
        if self._waits_aborted:
            self._waits_aborted.set_result(None)
            self._waits_aborted = None

    async def _download(self) -> None:
        self._on_done(await asyncio.to_thread(hub.download, self._name, self._check))
