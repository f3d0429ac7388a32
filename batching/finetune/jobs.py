"""What a caller can do with jobs: make, stop, resume, move, merge and delete them."""

import asyncio
import contextvars
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from batching.engine.engine import Engine
from batching.errors import InvalidRequest, NotFound, QueueFull, Unavailable
from batching.finetune.base import checked_fingerprint, move_adapters, trainable_config
from batching.finetune.disk import explain_disk, replacing, run_to_end
from batching.finetune.journal import Journal
from batching.finetune.memory import saved_bytes
from batching.finetune.reader import Parse
from batching.finetune.records import Job, StoredFile, new_id
from batching.finetune.store import Store, store_folder
from batching.finetune.worker import Worker
from batching.registry.catalog import Catalog
from batching.registry.fingerprint import fingerprint
from batching.text.replies import Replies
from batching.types.backend import Backend
from batching.types.caller import current_caller
from batching.types.model import ModelInfo
from batching.types.training import Hyperparameters, TrainingBackend

log = logging.getLogger(__name__)

TAKEOVER_POLL_S = 2.0
_SHOWN_JOBS = 6
_DATA_FIELDS = "training_file", "validation_file"


class Jobs:
    """It holds the store from the first request for it, or from the start if jobs are left to do."""

    def __init__(
        self,
        catalog: Catalog,
        engine: Engine,
        replies: Replies,
        backend: Backend,
        training: TrainingBackend,
        parse: Parse,
    ) -> None:
        self._catalog, self._engine, self._replies, self._training = catalog, engine, replies, training
        self._store = Store(store_folder(catalog.registry), replies.limits.max_stored_size)
        self.files = self._store.files
        self._worker = Worker(catalog, engine, replies, backend, training, parse, self.files)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._resuming: set[str] = set()
        self._opening, self._merging = asyncio.Lock(), asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._store.load()
        takeover = asyncio.create_task(self._take_over(), context=contextvars.Context())
        try:
            yield
        finally:
            takeover.cancel()
            await asyncio.wait([takeover])
            await asyncio.gather(*map(self._stop, list(self._tasks)))
            self._store.release()

    async def open(self, *, create: bool = False) -> None:
        """Before any use of files or jobs. Raises `Unavailable` while another server holds them."""
        async with self._opening:
            if self._store.is_claimed or not (create or await asyncio.to_thread(self._store.folder.exists)):
                return
            await self._store.claim()
            for journal in self._store.journals.values():
                if journal.job.is_active:
                    self._start(journal)

    def visible(self) -> list[Journal]:
        """To the caller, newest first."""
        return [each for each in reversed(self._store.journals.values()) if current_caller().may_see(each.job.tenant)]

    def get(self, job_id: str) -> Journal:
        journal = self._store.journals.get(job_id)
        if not (journal and current_caller().may_see(journal.job.tenant)):
            raise NotFound(f"No fine-tuning job has the id {job_id!r}.")
        return journal

    def progress(self) -> list[dict[str, Any]]:
        """Without the jobs that another server is running, which have moved on since they were read."""
        known = (each for each in self.visible() if self._store.is_claimed or not each.job.is_active)
        shown = sorted(known, key=lambda journal: journal.is_finished)
        return [each.progress() for place, each in enumerate(shown) if place < _SHOWN_JOBS or not each.is_finished]

    async def create(self, model_name: str, suffix: str, chosen: Hyperparameters, **fields: Any) -> Journal:
        model = await self._describe(model_name)
        config = await asyncio.to_thread(trainable_config, model, chosen)
        fields["fingerprint"] = await asyncio.to_thread(fingerprint, model.weights.path)
        job_id, tenant = new_id("ftjob"), current_caller().tenant
        name = re.sub(r"[\s:]+", "-", f"{model.name}-{suffix or 'ft'}") + f":{job_id[-8:]}"
        job = Job(id=job_id, tenant=tenant, model=model.name, name=name, hyperparameters=chosen, **fields)
        # Nothing is awaited between these checks and the listing, so no other request can slip in.
        self._check_files(job)
        self._check_count(tenant)
        journal = self._store.begin(job, saved_bytes(config, chosen))
        async with journal.lock:
            await self._store.write(journal)
            self._start(journal)
        return journal

    async def cancel(self, job_id: str) -> Journal:
        """Returns once its memory is free."""
        return await self._interrupt(job_id, "cancelled")

    async def pause(self, job_id: str) -> Journal:
        """Returns once it has saved, and its memory is free."""
        return await self._interrupt(job_id, "paused")

    async def resume(self, job_id: str) -> Journal:
        async with self._changing(job_id) as journal:
            job = journal.job
            if job.status not in ("failed", "paused"):
                raise InvalidRequest(f"Only a failed or paused job can be resumed, and this one is {job.status}.")
            await asyncio.to_thread(checked_fingerprint, job, await self._describe(job.model))
            self._check_files(job)
            if journal.is_finished:
                self._check_count(job.tenant)
            self._resuming.add(job_id)
            try:
                await journal.note("The job was resumed.")
                await journal.change(status="queued", finished_at=None, error=None)
            finally:
                self._resuming.remove(job_id)
            self._start(journal)
            return journal

    async def rebase(self, job_id: str) -> Journal:
        """Moves the job, its save and its adapters to the weights that its base has now."""
        async with self._changing(job_id) as journal:
            job = journal.job
            if job.is_active:
                raise InvalidRequest(f"The job is {job.status}. Pause it, or wait for its end.")
            model = await self._describe(job.model)
            found = await run_to_end(lambda: move_adapters(job, journal.adapters(), model))
            if found != job.fingerprint:
                await journal.change(fingerprint=found, is_merge_outdated=True)
                await journal.note(f"The job was moved to the weights that {job.model} has now.")
            return journal

    async def merge(self, job_id: str) -> Path:
        def write() -> None:
            checked_fingerprint(job, model)
            ends = model.end_tokens | self._replies.tokenizer(model.weights).end_tokens
            with replacing(journal.merged) as draft:
                self._training.merge(model.weights.path, journal.adapter(job.total_steps), draft, ends)

        async with self._changing(job_id) as journal, self._merging:
            job = journal.job
            if job.status != "succeeded":
                raise InvalidRequest(f"Only a job that has succeeded can be merged, and this one is {job.status}.")
            if job.is_merge_outdated or not await asyncio.to_thread(journal.merged.exists):
                model = await self._describe(job.model)
                await run_to_end(write)
                await journal.change(is_merge_outdated=False)
            return journal.merged

    async def delete(self, job_id: str) -> None:
        """With its adapters, its merged model, their names, and its results."""
        async with self._changing(job_id) as journal:
            if not journal.is_finished:
                raise InvalidRequest(f"The job is {journal.job.status}. Cancel it first, or wait for its end.")
            await self._store.delete(journal, self._catalog.unregister_adapters)

    async def delete_file(self, file: StoredFile) -> None:
        for job in self._unfinished():
            if file.id in (job.training_file, job.validation_file):
                which = f"The job {job.id}" if current_caller().may_see(job.tenant) else "An admin's job"
                raise InvalidRequest(f"{which} still needs this file. Wait for it, or cancel it.")
        await self.files.delete(file.id, file.tenant)

    async def _take_over(self) -> None:
        """Unfinished jobs go on as soon as no other server holds them."""
        while not self._store.is_claimed and any(job.is_active for job in self._unfinished()):
            try:
                with suppress(Unavailable):
                    await self.open(create=True)
            except OSError as error:
                log.error("The unfinished fine-tuning jobs cannot go on: %s", error)
                return
            await asyncio.sleep(TAKEOVER_POLL_S)

    @asynccontextmanager
    async def _changing(self, job_id: str) -> AsyncIterator[Journal]:
        async with self.get(job_id).lock:
            journal = self.get(job_id)  # it may have been deleted meanwhile
            if not journal.job.is_active and job_id in self._tasks:  # it is still clearing up
                await asyncio.wait([self._tasks[job_id]])
            yield journal

    async def _interrupt(self, job_id: str, status: Literal["cancelled", "paused"]) -> Journal:
        async with self._changing(job_id) as journal:
            await self._stop(job_id)
            if journal.is_finished or journal.job.status == status:
                raise InvalidRequest(f"The job cannot be {status}, as its status is already {journal.job.status}.")
            try:
                await journal.stop(status, f"The job was {status}.")
            except OSError as error:  # a failed job can be deleted, which makes room
                await journal.fail(explain_disk(error))
                raise
            return journal

    async def _describe(self, name: str) -> ModelInfo:
        """As the caller, who must be allowed to use it."""
        return await self._replies.in_time(self._engine.describe(name))

    def _unfinished(self) -> list[Job]:
        journals = self._store.journals.values()
        return [each.job for each in journals if not each.is_finished or each.job.id in self._resuming]

    def _check_files(self, job: Job) -> None:
        for field in _DATA_FIELDS:
            try:
                if getattr(job, field) is not None:
                    self.files.get(getattr(job, field))
            except NotFound as error:
                raise InvalidRequest(f"{field}: {error}", field) from None

    def _check_count(self, tenant: str) -> None:
        most = self._replies.limits.max_jobs
        if sum(job.tenant == tenant for job in self._unfinished()) >= most:
            raise QueueFull(f"You have {most} unfinished jobs already (--max-jobs). Wait for one, or cancel one.")

    def _start(self, journal: Journal) -> None:
        """As the server itself, now and after a restart."""
        job_id = journal.job.id
        self._tasks[job_id] = asyncio.create_task(self._worker.run(journal), context=contextvars.Context())
        self._tasks[job_id].add_done_callback(lambda _: self._tasks.pop(job_id))

    async def _stop(self, job_id: str) -> None:
        task = self._tasks.get(job_id)
        if task:
            if not task.cancelling():  # a second time would cut short its cleaning up
                task.cancel()
            await asyncio.wait([task])
