"""The description of DeepSeek's multi-head latent attention (MLA), which needs no torch."""

from dataclasses import dataclass, replace

from batching.layers.sharding import ShardPlan
from batching.layers.specs import AttentionSpec, Projections, WeightMatrix


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """A LatentAttentionSpec describes attention whose heads all take their keys and values from one latent vector.

    Its `heads` have one KV head. Their `dim` is that of the rotary part of a key, which is not in the latent.
    """

    query_rank: int  # of the bottleneck before the queries; 0 if there is none
    content_dim: int  # of the part of a head's key that comes from the latent
    value_dim: int
    interleaved_rope: bool  # RoPE turns neighbouring numbers, not the two halves

    @property
    def query_width(self) -> int:
        return self.heads.count * (self.content_dim + self.heads.dim)

    def qkv_proj(self, hidden: int) -> Projections:
        """The queries or their bottleneck, then the latent and the rotary key."""
        queries = {"q_a_proj": self.query_rank} if self.query_rank else {"q_proj": self.query_width}
        widths = queries | {"kv_a_proj_with_mqa": self.heads.latent + self.heads.dim}
        return Projections(hidden, {f"{self.name}.{module}": width for module, width in widths.items()})

    @property
    def q_b_proj(self) -> Projections | None:
        return Projections(self.query_rank, {f"{self.name}.q_b_proj": self.query_width}) if self.query_rank else None

    @property
    def k_b_proj(self) -> WeightMatrix:
        """Each head's matrix from a query's content to the latent, with their outputs side by side."""
        return WeightMatrix(f"{self.name}.k_b_proj", self.content_dim, self.heads.count * self.heads.latent)

    @property
    def v_b_proj(self) -> WeightMatrix:
        """Likewise from the latent to a value."""
        return WeightMatrix(f"{self.name}.v_b_proj", self.heads.latent, self.heads.count * self.value_dim)

    def o_proj(self, hidden: int) -> Projections:
        return Projections(self.heads.count * self.value_dim, {f"{self.name}.o_proj": hidden})

    def linears(self, hidden: int) -> list[Projections]:
        return [linear for linear in (self.qkv_proj(hidden), self.q_b_proj, self.o_proj(hidden)) if linear]

    def other_matrices(self, hidden: int) -> list[WeightMatrix]:
        return [self.k_b_proj, self.v_b_proj]

    def vector_parameters(self, hidden: int) -> int:
        return hidden + self.query_rank + self.heads.latent

    def activation_width(self, hidden: int) -> int:
        heads = self.heads
        by_head = 2 * heads.latent + heads.dim + self.content_dim + self.value_dim
        return sum(self.qkv_proj(hidden).outputs.values()) + self.query_width + heads.count * by_head

    def shard(self, plan: ShardPlan) -> "LatentAttentionSpec":
        """Every rank holds the whole KV cache."""
        count = plan.divide(self.heads.count, "attention heads")
        plan.split_outputs(f"{self.name}.{'q_b_proj' if self.query_rank else 'q_proj'}", self.query_width)
        for matrix in (self.k_b_proj, self.v_b_proj):
            plan.split_outputs(matrix.name, matrix.outputs)
        plan.split_inputs(f"{self.name}.o_proj", all_reduce=True)
        return replace(self, heads=plan.shared(self.heads, replace(self.heads, count=count)))
