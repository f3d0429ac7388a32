"""The life of a job: its data is checked, it waits for the device, trains, and leaves a model behind."""

import asyncio
import csv
import io
import logging
import time
from bisect import bisect_right
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any

from batching.engine.engine import Engine
from batching.engine.memory_lease import MemoryLease, NoRoom
from batching.errors import BatchingError, InvalidRequest, SwapTimeout, Unavailable, UnknownModel, Unloaded
from batching.finetune.base import checked_fingerprint, move_adapters, trainable_config
from batching.finetune.dataset import Dataset
from batching.finetune.disk import explain_disk, run_to_end
from batching.finetune.files import Files
from batching.finetune.journal import Journal
from batching.finetune.memory import STEP_BYTES, TrainingMemory, saved_bytes
from batching.finetune.reader import Parse, Reader
from batching.finetune.schedule import TrainingSchedule
from batching.finetune.session import Session
from batching.finetune.turns import Turns
from batching.registry.catalog import Catalog
from batching.text.replies import Replies
from batching.types.backend import Backend
from batching.types.model import SLOT_RANKS, ModelInfo
from batching.types.training import TrainingBackend, TrainingLimits

log = logging.getLogger(__name__)

RETRY_S = 15.0
TURN_S = 600.0  # for which a job trains before it gives way to another tenant's


class Worker:
    """It runs jobs. All of them share one thread for reading their data, and one place on the device."""

    def __init__(
        self,
        catalog: Catalog,
        engine: Engine,
        replies: Replies,
        backend: Backend,
        training: TrainingBackend,
        parse: Parse,
        files: Files,
    ) -> None:
        self._catalog, self._engine, self._replies = catalog, engine, replies
        self._backend, self._training, self._parse, self._files = backend, training, parse, files
        self._reading, self._device = Turns(), Turns()

    async def run(self, journal: Journal) -> None:
        """Until the job ends. If its task is cancelled, the job saves its progress and stays as it is."""
        try:
            await self._keep_trying(journal)
        except Unavailable as error:
            log.warning("%s is left for the next start. %s", journal.job.id, error)
        except BatchingError as error:
            await journal.fail(str(error), error.field if isinstance(error, InvalidRequest) else None)
        except OSError as error:
            log.error("%s failed: %s", journal.job.id, error)
            await journal.fail(explain_disk(error))
        except Exception as error:
            log.exception("%s failed.", journal.job.id)
            await journal.fail(f"{type(error).__name__}: {error}")
        finally:
            with suppress(OSError):
                await run_to_end(journal.remove_tokens)

    async def _keep_trying(self, journal: Journal) -> None:
        schedule = None
        while not journal.is_finished:
            try:
                schedule = schedule or await self._prepare(journal)
                await self._take_turns(journal, schedule)
            except (NoRoom, UnknownModel, Unloaded, SwapTimeout) as obstacle:
                # A job runs as the server itself, to which an unknown model's error lists every tenant's.
                cause = f"The model {journal.job.model} is gone." if isinstance(obstacle, UnknownModel) else obstacle
                await journal.change(status="queued")
                await journal.note(f"The job waits. {cause}", "warn")
                await asyncio.sleep(RETRY_S)

    async def _base(self, journal: Journal) -> ModelInfo:
        model = await self._engine.describe(journal.job.model)
        fingerprint = await asyncio.to_thread(checked_fingerprint, journal.job, model)
        if not journal.job.fingerprint:
            await run_to_end(lambda: move_adapters(journal.job, journal.adapters(), model))
            await journal.change(fingerprint=fingerprint)
        return model

    async def _prepare(self, journal: Journal) -> TrainingSchedule:
        job, chosen = journal.job, journal.job.hyperparameters
        schedule = TrainingSchedule(
            chosen, Dataset(journal.tokens("training_file")), Dataset(journal.tokens("validation_file"))
        )
        async with self._reading.line(job.tenant):
            model = await self._base(journal)
            config = await asyncio.to_thread(trainable_config, model, chosen)
            await run_to_end(journal.remove_tokens)
            for field, dataset in (("training_file", schedule.training), ("validation_file", schedule.validation)):
                if getattr(job, field) is not None:
                    await self._read(journal, field, dataset, model, schedule, saved_bytes(config, chosen))
            planned = job.total_steps, job.total_examples or len(schedule.training)
            if planned != (schedule.steps, len(schedule.training)) and await asyncio.to_thread(journal.state.exists):
                raise InvalidRequest(
                    f"Other examples fit {job.model} now than when the job began, so it cannot go on from its save. "
                    "Give the model its former context and chat template, and resume the job.",
                    "model",
                )
            await journal.change(status="queued", total_steps=schedule.steps, total_examples=len(schedule.training))
        return schedule

    async def _read(
        self,
        journal: Journal,
        field: str,
        dataset: Dataset,
        model: ModelInfo,
        schedule: TrainingSchedule,
        results_bytes: int,
    ) -> None:
        source = self._files.path(getattr(journal.job, field))
        reader = Reader(source, dataset, model, schedule.chosen.max_seq_len, self._replies, self._parse)
        has_begun = await asyncio.to_thread(journal.state.exists)
        try:
            with closing(reader):
                is_done = False
                while not is_done:
                    async with self._reading.turn():
                        is_done = await run_to_end(reader.advance)
                    tokens_bytes = schedule.training.size_bytes + schedule.validation.size_bytes
                    journal.reserve(results_bytes + tokens_bytes + STEP_BYTES * schedule.steps)
            if not has_begun:
                reader.check_losses()
        except InvalidRequest as error:
            raise InvalidRequest(f"{field}: {error}", field) from None
        if not journal.job.total_steps:
            await journal.note(f"{field} has {len(dataset)} examples.")
        if reader.left_out and not has_begun:
            await journal.note(f"{field}: {reader.left_out} more are left out, as {reader.losses()}", "warn")

    async def _take_turns(self, journal: Journal, schedule: TrainingSchedule) -> None:
        line = self._device.line(journal.job.tenant)
        if line.locked() or self._device.is_taken:
            await journal.note("The job waits for another that is running.")
        async with line:
            while not journal.is_finished:
                async with self._device.turn():
                    await self._take_turn(journal, schedule)

    async def _take_turn(self, journal: Journal, schedule: TrainingSchedule) -> None:
        model, chosen = await self._base(journal), schedule.chosen
        config = await asyncio.to_thread(trainable_config, model, chosen)
        needs = TrainingMemory(config, chosen, 2 if self._backend.has_own_memory else 4, schedule.longest)
        most_tokens = max(needs.longest, min(2 * self._backend.defaults.step_tokens, needs.longest * chosen.batch_size))
        sizes = range(needs.longest, most_tokens + 1)
        await self._engine.load(model.name)
        self._check_rank(model, chosen.lora_rank)
        async with self._engine.lease_manager.lending(
            model.weights, *map(needs.size_bytes, (sizes[0], sizes[-1]))
        ) as lease:
            batch_tokens = sizes[bisect_right(sizes, lease.size_bytes, key=needs.size_bytes) - 1]
            room = TrainingLimits(batch_tokens, needs.keeps_dequantized, lease.give_way)
            training = asyncio.create_task(self._train(journal, model, schedule, lease, room))
            try:
                await asyncio.shield(training)
            finally:
                lease.is_due = True
                await asyncio.wait([training])
        if journal.is_finished:
            return
        if lease.recalled_for == "swap":
            raise NoRoom(f"{model.name} has made room for another model.")
        await journal.change(status="queued")
        if lease.recalled_for == "order":  # it keeps its turn, as the other jobs must not load a model either
            await self._wait_for_load(journal)
        else:
            await journal.note("The job waits while another takes its turn.")

    def _check_rank(self, model: ModelInfo, rank: int) -> None:
        core = self._engine.model_manager.cores.get(model.weights)
        most = core.runner.capacity.adapter_slots * SLOT_RANKS if core else rank
        if rank > most:
            problem = f"{model.name} can serve adapters up to rank {most}. Lower it, or raise --lora-ranks."
            raise InvalidRequest(f"lora_rank: {problem}", "lora_rank")

    async def _wait_for_load(self, journal: Journal) -> None:
        """Whoever had the model sleep or unload wants the device for something else."""
        await journal.note(f"The job waits until {journal.job.model} is loaded again.", "warn")
        while True:
            await asyncio.sleep(RETRY_S / 10)
            if (await self._base(journal)).weights in self._engine.model_manager.cores:
                return

    async def _train(
        self, journal: Journal, model: ModelInfo, schedule: TrainingSchedule, lease: MemoryLease, room: TrainingLimits
    ) -> None:
        def is_turn_over() -> bool:
            return self._device.is_wanted and time.monotonic() >= turn_end

        job, turn_end = journal.job, time.monotonic() + TURN_S
        make = partial(self._training.trainer, lease.loaded_model.handle, model, schedule.chosen, room, journal.state)
        register = partial(self._catalog.register_adapter, parent=job.model, owner=job.tenant)
        with suppress(NoRoom):
            await Session(journal, schedule, lease, await asyncio.to_thread(make), register, is_turn_over).run()
            await self._files.delete(job.result_file, job.tenant)  # an interrupted run may have written it
            async with self._files.drafting(job.tenant, job.result_file) as draft:
                await run_to_end(lambda: draft.write(_as_csv(journal.metrics)))
                await self._files.add(draft, "step_metrics.csv", "fine-tune-results")
            done = f"The job has succeeded. The new model is {job.name}."
            await journal.stop("succeeded", done, trained_tokens=schedule.tokens, result_files=[job.result_file])


def _as_csv(metrics: list[dict[str, Any]]) -> bytes:
    rows: dict[int, dict[str, Any]] = {}
    for each in metrics:
        rows.setdefault(each["step"], {}).update(each)
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(chain(*metrics))))
    writer.writeheader()
    writer.writerows(rows.values())
    return text.getvalue().encode()
