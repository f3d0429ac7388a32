"""The descriptions of LFM2's short convolution and of Mamba2, which need no torch."""

from dataclasses import dataclass, replace

from batching.layers.sharding import ShardPlan
from batching.layers.specs import BlockSpec, Projections, RecurrentState


@dataclass(frozen=True, slots=True)
class ShortConvSpec(BlockSpec):
    """A ShortConvSpec describes a causal convolution of a few tokens between two gates. It keeps only those tokens."""

    norm: str
    channels: int
    conv_width: int

    def in_proj(self, hidden: int) -> Projections:
        """The gate before the convolution, the gate after it, and its input."""
        return Projections(hidden, {f"{self.name}.in_proj": 3 * self.channels})

    def out_proj(self, hidden: int) -> Projections:
        return Projections(self.channels, {f"{self.name}.out_proj": hidden})

    def linears(self, hidden: int) -> list[Projections]:
        return [self.in_proj(hidden), self.out_proj(hidden)]

    def vector_parameters(self, hidden: int) -> int:
        return hidden + self.conv_width * self.channels

    def activation_width(self, hidden: int) -> int:
        return 6 * self.channels

    @property
    def recurrent_state(self) -> RecurrentState:
        return RecurrentState(conv_shape=(self.conv_width - 1, self.channels), matrices_shape=(0, 0, 0))

    def shard(self, plan: ShardPlan) -> "ShortConvSpec":
        channels = plan.divide(self.channels, "convolution channels")
        plan.split_outputs(f"{self.name}.in_proj", self.channels, self.channels, self.channels)
        plan.split_outputs(f"{self.name}.conv", self.channels)
        plan.split_inputs(f"{self.name}.out_proj", all_reduce=True)
        return replace(self, channels=channels)


@dataclass(frozen=True, slots=True)
class Mamba2Spec(BlockSpec):
    """A Mamba2Spec describes a state space block, whose state has a fixed size."""

    norm: str
    heads: int
    head_dim: int
    groups: int  # of heads, which share B and C and are normed together
    state_dim: int
    conv_width: int

    @property
    def inner(self) -> int:
        """The width of all heads."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Of the convolution, which runs over x, B and C."""
        return self.inner + 2 * self.groups * self.state_dim

    def in_proj(self, hidden: int) -> Projections:
        """The gate, the convolution's input, and each head's time step."""
        return Projections(hidden, {f"{self.name}.in_proj": self.inner + self.channels + self.heads})

    def out_proj(self, hidden: int) -> Projections:
        return Projections(self.inner, {f"{self.name}.out_proj": hidden})

    def linears(self, hidden: int) -> list[Projections]:
        return [self.in_proj(hidden), self.out_proj(hidden)]

    def vector_parameters(self, hidden: int) -> int:
        return hidden + (self.conv_width + 1) * self.channels + self.inner

    def activation_width(self, hidden: int) -> int:
        return 2 * self.channels + 4 * self.inner

    @property
    def recurrent_state(self) -> RecurrentState:
        return RecurrentState(
            conv_shape=(self.conv_width - 1, self.channels),
            matrices_shape=(self.heads, self.state_dim, self.head_dim),
        )

    def shard(self, plan: ShardPlan) -> "Mamba2Spec":
        groups = plan.divide(self.groups, "groups of Mamba heads")
        xbc = self.inner, self.groups * self.state_dim, self.groups * self.state_dim
        plan.split_outputs(f"{self.name}.in_proj", self.inner, *xbc, self.heads)
        plan.split_outputs(f"{self.name}.conv1d", *xbc)
        plan.split_outputs(f"{self.name}.norm", self.inner)
        for module in ("A_log", "D", "dt_bias"):
            plan.split_outputs(f"{self.name}.{module}", self.heads)
        plan.split_inputs(f"{self.name}.out_proj", all_reduce=True)
        return replace(self, heads=self.heads // plan.ranks, groups=groups)
