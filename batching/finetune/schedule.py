"""The steps of a job: which examples each has and at what rate it learns. None of it depends on an interruption."""

import math
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from batching.finetune.dataset import Dataset
from batching.types.training import Example, Hyperparameters


@dataclass(slots=True)
class TrainingSchedule:
    chosen: Hyperparameters
    training: Dataset
    validation: Dataset
    _order: tuple[int, Sequence[int]] = (-1, ())  # of one epoch

    @property
    def epoch_steps(self) -> int:
        return -(-len(self.training) // self.chosen.batch_size)

    @property
    def steps(self) -> int:
        return self.epoch_steps * self.chosen.n_epochs

    @property
    def tokens(self) -> int:
        return self.chosen.n_epochs * self.training.tokens

    @property
    def longest(self) -> int:
        return max(self.training.longest, self.validation.longest)

    def examples(self, done: int) -> list[Example]:
        """It blocks."""
        epoch, place = divmod(done, self.epoch_steps)
        count, size = len(self.training), self.chosen.batch_size
        if self._order[0] != epoch:
            self._order = epoch, array("i", random.Random(f"{self.chosen.seed} {epoch}").sample(range(count), count))
        return self.training.read(self._order[1][place * size : (place + 1) * size])

    def validation_examples(self) -> list[Example]:
        """It blocks."""
        return self.validation.read(range(len(self.validation)))

    def learning_rate(self, done: int) -> float:
        """transformers' schedules, but for a warm-up that starts above zero: a short job has no step to waste."""
        chosen, warm = self.chosen, math.ceil(self.chosen.warmup_ratio * self.steps)
        past = (done - warm) / max(1, self.steps - warm)
        decays = {"cosine": (1 + math.cos(math.pi * past)) / 2, "linear": 1 - past, "constant": 1.0}
        share = (done + 1) / warm if done < warm else decays[chosen.lr_scheduler]
        return chosen.learning_rate * chosen.learning_rate_multiplier * share
