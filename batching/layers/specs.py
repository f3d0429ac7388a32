"""The blocks that a decoder is made of, as a family describes them. Every `name` is transformers' own for a module."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from batching.types.step import NO_WINDOW


class Activation(NamedTuple):
    """`clamped` is gpt-oss's: a SiLU of some sharpness, with a limit on both its factors, and one added to `up`."""

    kind: Literal["silu", "gelu", "sigmoid", "clamped"]
    sharpness: float = 1.0
    limit: float = 0.0


SILU = Activation("silu")


@dataclass(frozen=True, slots=True, eq=False)
class Heads:
    """What the attention layers of one type share."""

    count: int
    kv_count: int
    dim: int
    scale: float
    rope: Mapping[str, Any]  # as transformers' rope_parameters
    window: int = NO_WINDOW
    two_way: bool = False  # the tokens of an image all see each other, as far back as the window goes


@dataclass(frozen=True, slots=True)
class BlockSpec:
    """By itself, a block whose size does not count."""

    name: str

    def weights(self, hidden: int) -> int:
        return 0

    def live_width(self, hidden: int) -> int:
        """The numbers that it holds at once for each token."""
        return 0


@dataclass(frozen=True, slots=True)
class AttentionSpec(BlockSpec):
    norm: str
    heads: Heads
    head_norm: bool = False  # on queries and keys
    value_norm: bool = False
    gated: bool = False  # q_proj also makes a gate for each head's output
    sinks: bool = False
    keys_as_values: bool = False
    borrows: str | None = None  # an earlier block, whose keys and values it reads in place of its own

    @property
    def projections(self) -> dict[str, int]:
        keys = 0 if self.borrows else self.heads.kv_count
        counts = {"q": self.heads.count * (1 + self.gated), "k": keys, "v": 0 if self.keys_as_values else keys}
        return {f"{self.name}.{part}_proj": count * self.heads.dim for part, count in counts.items() if count}

    def weights(self, hidden: int) -> int:
        return hidden * (sum(self.projections.values()) + self.heads.count * self.heads.dim)

    def live_width(self, hidden: int) -> int:
        return sum(self.projections.values()) + 3 * self.heads.count * self.heads.dim


@dataclass(frozen=True, slots=True)
class GatedDeltaNetSpec(BlockSpec):
    """A Gated DeltaNet."""

    norm: str
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.values

    def state_bytes(self, item_bytes: int) -> int:
        return 4 * self.key_dim * self.values + item_bytes * (self.conv_width - 1) * self.channels

    def weights(self, hidden: int) -> int:
        return hidden * (self.channels + 2 * self.values)

    def live_width(self, hidden: int) -> int:
        return 2 * self.channels + 4 * self.values


@dataclass(frozen=True, slots=True)
class MLPSpec(BlockSpec):
    norm: str
    width: int
    activation: Activation

    def weights(self, hidden: int) -> int:
        return 3 * hidden * self.width

    def live_width(self, hidden: int) -> int:
        return 3 * self.width


@dataclass(frozen=True, slots=True)
class MoESpec(MLPSpec):
    router: str
    count: int
    top_k: int
    renormalize: bool = True
    shared_width: int = 0  # of an expert that every token visits

    def weights(self, hidden: int) -> int:
        return 3 * hidden * (self.count * self.width + self.shared_width)

    def live_width(self, hidden: int) -> int:
        return self.top_k * (3 * self.width + hidden) + 3 * self.shared_width


@dataclass(frozen=True, slots=True)
class ParallelMoESpec(MoESpec):
    """Experts beside the block before: they read the same residual, and their normed output is added to its."""

    out_norm: str = ""


@dataclass(frozen=True, slots=True)
class OutputNormSpec(BlockSpec):
    """Norms the output of the block before."""


@dataclass(frozen=True, slots=True)
class RescaleSpec(BlockSpec):
    """Multiplies the whole residual by a stored number."""


@dataclass(frozen=True, slots=True)
class LayerInputSpec(BlockSpec):
    """Mixes in a second embedding of the token, made for this layer."""

    layer: int
    width: int
    activation: Activation

    def weights(self, hidden: int) -> int:
        return 3 * hidden * self.width


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    layers: tuple[tuple[BlockSpec, ...], ...]
    eps: float
    tied_head: bool
    native_context: int
    stored_dtype: str | None
    norm_offset: float = 0.0  # added to the stored weights of norms
    embedding_gain: float = 1.0
    logit_cap: float | None = None
    layer_input_width: int = 0
    overflows_float16: bool = False
    held: range | None = None  # the layers on one device of a split

    @property
    def has_ends(self) -> bool:
        """The embeddings and the head, which stay with the first layer."""
        return self.held is None or 0 in self.held

    @property
    def held_layers(self) -> tuple[tuple[BlockSpec, ...], ...]:
        return self.layers if self.held is None else self.layers[self.held.start : self.held.stop]

    @property
    def blocks(self) -> list[BlockSpec]:
        return [block for layer in self.held_layers for block in layer]

    @property
    def table_weights(self) -> int:
        """Those that are only looked up."""
        return self.vocabulary * (self.hidden * (not self.tied_head) + len(self.layers) * self.layer_input_width)

    @property
    def weights(self) -> int:
        return (
            self.table_weights + self.vocabulary * self.hidden + sum(each.weights(self.hidden) for each in self.blocks)
        )

    def window(self, context_tokens: int) -> int:
        """Of the layers that free their pages, or else 0. That takes a full layer beside them, and a longer context."""
        windows = {block.heads.window for layer in self.layers for block in layer if isinstance(block, AttentionSpec)}
        return min(windows) if len(windows) == 2 and NO_WINDOW in windows and min(windows) < context_tokens else 0
