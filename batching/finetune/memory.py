"""The memory that training takes on the device, beside the weights, and the room that it takes on the disk."""

from dataclasses import dataclass

from batching.layers.projections import lora_target_shapes
from batching.layers.specs import DecoderConfig
from batching.types.training import LOGITS_AT_ONCE, WEIGHTS_AT_ONCE, Hyperparameters

KEPT_CHECKPOINTS = 3  # the last epochs' adapters get names, as at OpenAI
STEP_BYTES = 512  # of a step's event and its row in the results
MAX_DEQUANTIZED_BYTES = 1 << 30
_FLOAT32_BYTES = 4


def count_lora_parameters(config: DecoderConfig, hyperparameters: Hyperparameters) -> int:
    shapes = lora_target_shapes(config, hyperparameters.target_modules).values()
    return hyperparameters.lora_rank * sum(sum(shape) for shape in shapes)


def saved_bytes(config: DecoderConfig, hyperparameters: Hyperparameters) -> int:
    """The size of a job's adapters, and of its training state, which holds the parameters and their two moments."""
    copies = 3 + min(KEPT_CHECKPOINTS, hyperparameters.n_epochs)
    return copies * _FLOAT32_BYTES * count_lora_parameters(config, hyperparameters)


@dataclass(frozen=True, slots=True)
class TrainingMemory:
    """A TrainingMemory estimates the device memory that a job needs, for each size of a micro-batch."""

    config: DecoderConfig
    hyperparameters: Hyperparameters
    item_bytes: int  # of an activation
    max_example_tokens: int

    @property
    def keeps_dequantized(self) -> bool:
        return self.config.parameter_count * self.item_bytes <= MAX_DEQUANTIZED_BYTES

    def size_bytes(self, batch_tokens: int) -> int:
        config = self.config
        # Each parameter has a gradient, two moments and the optimizer's scratch.
        lora_bytes = 5 * _FLOAT32_BYTES * count_lora_parameters(config, self.hyperparameters)
        dequantized_weights = config.parameter_count if self.keeps_dequantized else 3 * WEIGHTS_AT_ONCE
        logits_bytes = 16 * min(LOGITS_AT_ONCE, batch_tokens * config.vocab_size)
        return (
            lora_bytes + self.item_bytes * dequantized_weights + logits_bytes + batch_tokens * self._bytes_per_token()
        )

    def _bytes_per_token(self) -> int:
        config = self.config
        checkpointed_bytes = self.item_bytes * len(config.layers) * (config.hidden + 2 * config.layer_input_width)
        layer_widths = [sum(block.activation_width(config.hidden) for block in layer) for layer in config.layers]
        widest_layer_bytes = 4 * self.item_bytes * max(layer_widths)
        # With attention sinks, transformers holds all scores. Elsewhere it holds at most a mask.
        heads_with_sinks = max((block.heads.count for block in config.attention_blocks if block.sinks), default=0)
        scores_bytes = self.max_example_tokens * (16 * heads_with_sinks + 2 * self.item_bytes)
        return checkpointed_bytes + widest_layer_bytes + 48 * config.hidden + scores_bytes
