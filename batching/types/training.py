"""What a fine-tuning job and the runtime tell each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from batching.settings import Record, listed
from batching.types.backend import Model
from batching.types.model import ModelInfo

# The most elements that a trainer holds of logits, and of dequantized weights.
LOGITS_AT_ONCE = 1 << 26
WEIGHTS_AT_ONCE = 1 << 25
_ATTENTION_PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"


class Hyperparameters(Record):
    """Hyperparameters are the settings of one fine-tuning job. "auto" stands for a setting's default."""

    model_config = ConfigDict(extra="forbid")

    n_epochs: int = Field(3, ge=1, le=10_000)
    batch_size: int = Field(16, ge=1)
    learning_rate: float = Field(2e-4, gt=0)
    learning_rate_multiplier: float = Field(1.0, gt=0)
    lr_scheduler: str = Field("cosine", pattern="^(cosine|linear|constant)$")
    warmup_ratio: float = Field(0.1, ge=0, le=1)
    weight_decay: float = Field(0.01, ge=0)
    lora_rank: int = Field(16, ge=1)
    lora_alpha: float = Field(32, gt=0)
    lora_dropout: float = Field(0.05, ge=0, lt=1)
    target_modules: Annotated[tuple[str, ...], BeforeValidator(listed), Field(min_length=1)] = _ATTENTION_PROJECTIONS
    max_seq_len: int = Field(4096, ge=2)
    seed: int = Field(42, ge=-(1 << 62), le=1 << 62)

    @field_validator("target_modules")
    @classmethod
    def _drop_repeats(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(given))

    @model_validator(mode="before")
    @classmethod
    def _drop_auto(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value != "auto"}


@dataclass(frozen=True, slots=True)
class Example:
    """An Example is one tokenized conversation to train on."""

    tokens: Sequence[int]
    loss_spans: tuple[range, ...]  # the positions of the tokens that the loss is on


@dataclass(frozen=True, slots=True)
class Score:
    """A Score holds the means over the tokens that the loss is on."""

    loss: float
    accuracy: float


@dataclass(frozen=True, slots=True)
class TrainingLimits:
    """TrainingLimits say how much of the device a trainer may take."""

    batch_tokens: int  # in one micro-batch, padding included
    keeps_dequantized: bool  # the whole model, from one backward pass to the next
    give_way: Callable[[], None]  # runs the device thread's other jobs, and raises to end a pass


class Trainer(Protocol):
    """A Trainer holds one LoRA adapter and its optimizer.

    Making one blocks, and does not touch the device. The device thread calls all but the `save` methods.
    """

    step: int  # updates so far

    def start(self) -> None: ...

    def update(self, examples: Sequence[Example], learning_rate: float) -> Score:
        """Makes one optimizer step. If it raises, nothing has changed."""

    def evaluate(self, examples: Sequence[Example]) -> Score: ...

    def snapshot(self) -> None:
        """Copies to the host what the `save` methods write."""

    def save_state(self, file: Path) -> None: ...

    def save_adapter(self, folder: Path) -> None: ...

    def close(self) -> None: ...


class TrainingBackend(Protocol):
    """A TrainingBackend makes trainers, and merges adapters into their base models. Its methods block."""

    def make_trainer(
        self,
        served_model: Model,
        model: ModelInfo,
        hyperparameters: Hyperparameters,
        limits: TrainingLimits,
        state_file: Path,
    ) -> Trainer:
        """It goes on from `state_file`, if that file exists."""

    def merge(self, base: Path, adapter: Path, folder: Path, end_tokens: frozenset[int]) -> None: ...
