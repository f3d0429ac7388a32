"""Trains for as long as one loan of the device lasts."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from batching.engine.memory_lease import MemoryLease, NoRoom
from batching.finetune.disk import replacing
from batching.finetune.journal import Journal
from batching.finetune.memory import CHECKPOINTS
from batching.finetune.records import new_id
from batching.finetune.schedule import TrainingSchedule
from batching.registry.adapters import record_base
from batching.types.training import Trainer

SAVE_INTERVAL_S = 30.0


class Session:
    """It runs a job's updates, and saves its state and its checkpoints."""

    def __init__(
        self,
        journal: Journal,
        schedule: TrainingSchedule,
        lease: MemoryLease,
        trainer: Trainer,
        register: Callable[[str, Path], None],
        is_turn_over: Callable[[], bool],
    ) -> None:
        self._journal, self._schedule, self._trainer, self._register = journal, schedule, trainer, register
        self._lease, self._on_device, self._is_turn_over = lease, lease.device.run, is_turn_over
        self._saved_step, self._saved_at = trainer.step, time.monotonic()

    async def run(self) -> None:
        """Raises `NoRoom`, with its progress saved, if the loan or the turn ends first. It must not be cancelled."""
        try:
            await self._on_device(self._trainer.start)
            await self._train()
        except NoRoom:
            await self._save()
            raise
        finally:
            await self._on_device(self._trainer.close)

    async def _train(self) -> None:
        journal, schedule, trainer = self._journal, self._schedule, self._trainer
        await journal.rewind(trainer.step)
        await journal.change(status="running")
        await journal.note(f"Training resumes after step {trainer.step}." if trainer.step else "Training starts.")
        first_step = trainer.step
        while True:
            if trainer.step and trainer.step % schedule.epoch_steps == 0:
                await self._end_epoch(trainer.step)
            if trainer.step == schedule.steps:
                return
            if self._lease.recalled_for or self._lease.is_due:
                raise NoRoom("The device is wanted back.")
            if trainer.step > first_step and self._is_turn_over():
                raise NoRoom("It is another tenant's turn.")
            examples = await asyncio.to_thread(schedule.examples, trainer.step)
            rate = schedule.learning_rate(trainer.step)
            score = await self._on_device(partial(trainer.update, examples, rate))
            data = {"step": trainer.step, "total_steps": schedule.steps, "learning_rate": rate}
            data |= {"train_loss": score.loss, "train_mean_token_accuracy": score.accuracy}
            await journal.note(f"Step {trainer.step}/{schedule.steps}: training loss={score.loss:.4f}", data=data)
            if time.monotonic() - self._saved_at >= SAVE_INTERVAL_S:
                await self._save()

    async def _end_epoch(self, step: int) -> None:
        """After an interruption it does what is left."""
        journal, schedule = self._journal, self._schedule
        metrics = {name: value for each in journal.metrics if each["step"] == step for name, value in each.items()}
        if schedule.validation and "full_valid_loss" not in metrics:
            examples = await asyncio.to_thread(schedule.validation_examples)
            score = await self._on_device(partial(self._trainer.evaluate, examples))
            data = {"step": step, "full_valid_loss": score.loss, "full_valid_mean_token_accuracy": score.accuracy}
            await journal.note(f"Step {step}/{schedule.steps}: validation loss={score.loss:.4f}", data=data)
            metrics |= data
        is_listed = any(each["step_number"] == step for each in journal.job.checkpoints)
        if is_listed or schedule.steps - step >= CHECKPOINTS * schedule.epoch_steps:
            return
        await self._save(with_adapter=True)
        name = journal.job.name + ("" if step == schedule.steps else f"-step-{step}")
        await asyncio.to_thread(self._register, name, journal.adapter(step))
        listed = {"id": new_id("ftckpt"), "created_at": int(time.time()), "step_number": step, "metrics": metrics}
        await journal.change(checkpoints=[*journal.job.checkpoints, listed | {"fine_tuned_model_checkpoint": name}])

    async def _save(self, with_adapter: bool = False) -> None:
        def write() -> None:
            with replacing(self._journal.state) as draft:
                trainer.save_state(draft)
            if with_adapter:
                with replacing(self._journal.adapter(trainer.step)) as draft:
                    trainer.save_adapter(draft)
                    record_base(draft, str(self._journal.job.fingerprint))

        trainer = self._trainer
        if trainer.step > self._saved_step or with_adapter:
            await self._on_device(trainer.snapshot)
            await asyncio.to_thread(write)
        self._saved_step, self._saved_at = trainer.step, time.monotonic()
