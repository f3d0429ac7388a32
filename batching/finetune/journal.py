"""One job's folder: its record, its events, the state that it resumes from, and its adapters."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any, Literal

from batching.finetune.disk import DRAFT_SUFFIX, append, remove, run_to_end, size_of
from batching.finetune.quota import Quota
from batching.finetune.records import Event, Job, Status, new_id, read_records, write_records

log = logging.getLogger(__name__)

RECORD = "job.json"
_POINTS = 200
_MOST_ERROR_CHARACTERS = 2000  # an error may quote the data


class Journal:
    """It writes each change before it shows it, so that what a client has seen outlives a crash."""

    def __init__(self, folder: Path, job: Job, quota: Quota) -> None:
        self.folder, self.job, self._quota = folder, job, quota
        self.state, self.merged = folder / "state.safetensors", folder / "merged"
        self._log = folder / "events.jsonl"
        self.events: list[Event] = []
        self.lock = asyncio.Lock()  # held by the one request that is changing the job

    @property
    def is_finished(self) -> bool:
        return self.job.finished_at is not None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [event.data for event in self.events if event.data]

    def adapter(self, step: int) -> Path:
        return self.folder / ("adapter" if step == self.job.total_steps else f"checkpoint-{step}")

    def adapters(self) -> list[Path]:
        """Those on the disk, registered or not yet. It blocks."""
        found = [*self.folder.glob("adapter"), *self.folder.glob("checkpoint-*")]
        return [folder for folder in found if not folder.suffix]

    def tokens(self, field: str) -> Path:
        """Where a file's examples wait. It is named as a draft is, so that a crash does not leave it behind."""
        return self.folder / f"{field}.tokens{DRAFT_SUFFIX}"

    def read_events(self) -> None:
        """It blocks."""
        self.events = list(read_records(Event, [self._log]))

    def size_on_disk(self) -> int:
        """A merged model is an admin's doing, so the tenant is not charged for it. It blocks."""
        return size_of(self.folder) - size_of(self.merged)

    def reserve(self, size_bytes: int) -> None:
        self._quota.reserve(self.job.tenant, self.job.id, size_bytes)

    async def note(
        self, message: str, level: Literal["info", "warn", "error"] = "info", data: dict[str, Any] | None = None
    ) -> None:
        """A job that waits for long says why only once."""
        if self.events and self.events[-1].message == message:
            return
        log.log(logging.DEBUG if data else logging.INFO, "%s: %s", self.job.id, message)
        event = Event(id=new_id("ftevent"), level=level, message=message, data=data)
        try:
            # The line break comes first, as a crash may have cut the last line short.
            await run_to_end(lambda: append(self._log, f"\n{event.model_dump_json()}".encode()))
        finally:
            self.events.append(event)

    async def change(self, **fields: Any) -> None:
        self.job = await self._write(**fields)

    async def rewind(self, step: int) -> None:
        """Forget the metrics of later steps, which will run again."""
        events = [event for event in self.events if not event.data or event.data["step"] <= step]
        await run_to_end(lambda: write_records(self._log, events))
        self.events = events

    async def stop(self, status: Status, message: str, **fields: Any) -> None:
        """Ends or pauses the job. Its save goes only when it can no longer be resumed."""
        finished_at = None if status == "paused" else int(time.time())
        await self.note(message)
        job = await self._write(status=status, finished_at=finished_at, **fields)
        try:
            if status != "paused":
                await run_to_end(lambda: remove(self.state))
            await self._settle()
        finally:
            self.job = job

    async def fail(self, message: str, field: str | None = None) -> None:
        """It works on a full disk too. If the failure cannot be written, the next start resumes the job."""
        message = message[:_MOST_ERROR_CHARACTERS]
        error = {"code": f"invalid_{field}" if field else "training_failed", "message": message, "param": field}
        fields = {"status": "failed", "finished_at": int(time.time()), "error": error}
        for step in (self._settle, lambda: self.note(message, "error"), lambda: self._write(**fields)):
            try:
                await step()
            except OSError as problem:
                log.warning("The failure of %s is not wholly recorded: %s", self.job.id, problem)
        self.job = self.job.model_copy(update=fields)

    def progress(self) -> dict[str, Any]:
        """For the status page."""
        job, steps = self.job, [each for each in self.metrics if "train_loss" in each]
        shown = steps[: -1 : len(steps) // _POINTS + 1] + steps[-1:]
        return job.model_dump(include={"id", "name", "status", "total_steps"}) | {
            "message": self.events[-1].message if self.events else "",
            "steps": [each["step"] for each in shown],
            "losses": [round(each["train_loss"], 4) for each in shown],
        }

    def remove_tokens(self) -> None:
        """It blocks."""
        for field in ("training_file", "validation_file"):
            remove(self.tokens(field))

    async def _settle(self) -> None:
        """A job that has stopped counts for what it has stored, and no longer for what it was to store."""
        await run_to_end(self.remove_tokens)
        self._quota.record(self.job.tenant, self.job.id, await run_to_end(self.size_on_disk))

    async def _write(self, **fields: Any) -> Job:
        job = self.job.model_copy(update=fields)
        await run_to_end(lambda: write_records(self.folder / RECORD, [job]))
        return job
