"""The steps of a job: the examples and the learning rate of each. None of it depends on an interruption."""

import math
import random
from array import array
from collections.abc import Sequence

from batching.finetune.dataset import Dataset
from batching.types.training import Example, Hyperparameters


class TrainingSchedule:
    """A TrainingSchedule maps the number of steps done so far to the next step's examples and learning rate."""

    def __init__(self, hyperparameters: Hyperparameters, training: Dataset, validation: Dataset) -> None:
        self.hyperparameters = hyperparameters
        self.training = training
        self.validation = validation
        self._shuffled_epoch: int | None = None
        self._shuffled_records: Sequence[int] = ()

    @property
    def steps_per_epoch(self) -> int:
        batch_size = self.hyperparameters.batch_size
        return (len(self.training) + batch_size - 1) // batch_size

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.hyperparameters.n_epochs

    @property
    def total_tokens(self) -> int:
        return self.training.total_tokens * self.hyperparameters.n_epochs

    @property
    def max_example_tokens(self) -> int:
        return max(self.training.max_example_tokens, self.validation.max_example_tokens)

    def examples(self, steps_done: int) -> list[Example]:
        """It blocks."""
        epoch, step_in_epoch = divmod(steps_done, self.steps_per_epoch)
        if epoch != self._shuffled_epoch:
            rng = random.Random(f"{self.hyperparameters.seed} {epoch}")
            count = len(self.training)
            self._shuffled_records = array("i", rng.sample(range(count), count))
            self._shuffled_epoch = epoch
        batch_size = self.hyperparameters.batch_size
        start = step_in_epoch * batch_size
        return self.training.read(self._shuffled_records[start : start + batch_size])

    def validation_examples(self) -> list[Example]:
        """It blocks."""
        return self.validation.read(range(len(self.validation)))

    def learning_rate(self, steps_done: int) -> float:
        peak_rate = self.hyperparameters.learning_rate * self.hyperparameters.learning_rate_multiplier
        return peak_rate * self._learning_rate_factor(steps_done)

    def _learning_rate_factor(self, steps_done: int) -> float:
        """transformers' schedules, but for a warm-up that starts above zero: a short job has no step to waste."""
        warmup_steps = math.ceil(self.hyperparameters.warmup_ratio * self.total_steps)
        if steps_done < warmup_steps:
            return (steps_done + 1) / warmup_steps
        progress = (steps_done - warmup_steps) / max(1, self.total_steps - warmup_steps)
        factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return factors[self.hyperparameters.lr_scheduler]
