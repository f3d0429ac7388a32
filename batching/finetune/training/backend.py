"""The way into the trainer. transformers and PEFT take seconds to import, so that waits until a job needs them."""

from pathlib import Path

from batching.types.backend import Model
from batching.types.model import ModelInfo
from batching.types.training import Hyperparameters, Trainer, TrainingLimits


class TorchTraining:
    """A TorchTraining is the `TrainingBackend` for models of the native families."""

    def make_trainer(
        self,
        served_model: Model,
        model: ModelInfo,
        hyperparameters: Hyperparameters,
        limits: TrainingLimits,
        state_file: Path,
    ) -> Trainer:
        from batching.finetune.training.trainer import LoraTrainer
        from batching.runtime.native_model import NativeModel

        assert isinstance(served_model, NativeModel)
        return LoraTrainer(model, *served_model.parts, hyperparameters, limits, state_file)

    def merge(self, base: Path, adapter: Path, folder: Path, end_tokens: frozenset[int]) -> None:
        from batching.finetune.training.merge import write_merged

        write_merged(base, adapter, folder, end_tokens)
