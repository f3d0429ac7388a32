"""LoRA training around weights that are being served. transformers and PEFT take seconds to import, so they wait."""

from pathlib import Path

from batching.types.backend import Model
from batching.types.model import ModelInfo
from batching.types.training import Hyperparameters, Trainer, TrainingLimits


class TorchTraining:
    def trainer(
        self, handle: Model, model: ModelInfo, chosen: Hyperparameters, room: TrainingLimits, state: Path
    ) -> Trainer:
        from batching.finetune.training.trainer import LoraTrainer
        from batching.runtime.native import NativeModel

        assert isinstance(handle, NativeModel)
        return LoraTrainer(model, *handle.parts, chosen, room, state)

    def merge(self, base: Path, adapter: Path, folder: Path, end_tokens: frozenset[int]) -> None:
        from batching.finetune.training.merge import write_merged

        write_merged(base, adapter, folder, end_tokens)
