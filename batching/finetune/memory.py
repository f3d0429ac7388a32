"""The memory that training takes on the device, beside the weights, and the room that it takes on the disk."""

from dataclasses import dataclass

from batching.layers.projections import targeted
from batching.layers.specs import AttentionSpec, DecoderConfig
from batching.types.training import LOGITS_AT_ONCE, WEIGHTS_AT_ONCE, Hyperparameters

CHECKPOINTS = 3  # the last epochs' adapters get names, as at OpenAI
STEP_BYTES = 512  # of a step's event and its row in the results
_MOST_DEQUANTIZED_BYTES = 1 << 30


def trained_weights(config: DecoderConfig, chosen: Hyperparameters) -> int:
    return chosen.lora_rank * sum(map(sum, targeted(config, chosen.target_modules).values()))


def saved_bytes(config: DecoderConfig, chosen: Hyperparameters) -> int:
    """Of the adapters, and of a state that holds the weights and their two moments, all in float32."""
    return 4 * trained_weights(config, chosen) * (3 + min(CHECKPOINTS, chosen.n_epochs))


@dataclass(frozen=True, slots=True)
class TrainingMemory:
    config: DecoderConfig
    chosen: Hyperparameters
    item_bytes: int
    longest: int  # example, in tokens

    @property
    def keeps_dequantized(self) -> bool:
        return self.config.weights * self.item_bytes <= _MOST_DEQUANTIZED_BYTES

    def size_bytes(self, batch_tokens: int) -> int:
        config, hidden, item = self.config, self.config.hidden, self.item_bytes
        # Each has a gradient, two moments and the optimizer's scratch, all in float32.
        trained = 20 * trained_weights(config, self.chosen)
        dequantized = item * (config.weights if self.keeps_dequantized else 3 * WEIGHTS_AT_ONCE)
        checkpoints = item * len(config.layers) * (hidden + 2 * config.layer_input_width)
        one_layer = 4 * item * max(sum(each.live_width(hidden) for each in layer) for layer in config.layers)
        # With sinks, transformers holds all scores. Elsewhere it holds at most a mask.
        heads = max(
            (each.heads.count for each in config.blocks if isinstance(each, AttentionSpec) and each.sinks), default=0
        )
        scores = self.longest * (16 * heads + 2 * item)
        logits = 16 * min(LOGITS_AT_ONCE, batch_tokens * config.vocabulary)
        return trained + dequantized + logits + batch_tokens * (checkpoints + one_layer + 48 * hidden + scores)
