"""Tensor parallelism: which heads and feed-forward columns each of several ranks takes."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from batching.errors import ModelError
from batching.layers.specs import AttentionSpec, BlockSpec, DecoderConfig, GatedDeltaNetSpec, Heads, MLPSpec, MoESpec


class Cut(NamedTuple):
    """A rank's part of a module's outputs."""

    total: int
    kept: list[int]


@dataclass(slots=True)
class Shard:
    """A block's first projections are cut by outputs. Its last one then has only some inputs, and yields a summand."""

    whole: DecoderConfig
    ranks: int
    rank: int = 0
    config: DecoderConfig = field(init=False)  # of the narrower model that each rank runs
    heads: dict[Heads, Heads] = field(default_factory=dict)
    cuts: dict[str, Cut] = field(default_factory=dict)  # by module
    last: dict[str, bool] = field(default_factory=dict)  # by module: whether the ranks add up right after it

    def __post_init__(self) -> None:
        self.config = replace(self.whole, layers=tuple(tuple(map(self._narrow, each)) for each in self.whole.layers))

    def _narrow(self, spec: BlockSpec) -> BlockSpec:
        match spec:
            case AttentionSpec():
                return self._attention(spec)
            case GatedDeltaNetSpec():
                return self._delta(spec)
            case MoESpec(name, width=width, shared_width=shared):  # the ranks add up once the experts are combined
                shared = shared and self._unit(f"{name}.shared_expert", shared, adds_up=False)
                return replace(spec, width=self._unit(f"{name}.experts", width, adds_up=False), shared_width=shared)
            case MLPSpec(name, width=width):
                return replace(spec, width=self._unit(name, width, adds_up=True))
        return spec

    def _attention(self, spec: AttentionSpec) -> AttentionSpec:
        name, heads = spec.name, spec.heads
        count = self._part(heads.count, "attention heads")
        # Where there are fewer key-value heads than ranks, neighbours each hold a copy of one.
        kv_count = 1 if self.ranks % heads.kv_count == 0 else self._part(heads.kv_count, "key-value heads")
        first = self.rank * heads.kv_count // self.ranks * heads.dim
        keys = Cut(heads.kv_count * heads.dim, [*range(first, first + kv_count * heads.dim)])
        self.cuts |= {f"{name}.k_proj": keys, f"{name}.v_proj": keys, f"{name}.sinks": self._cut(heads.count)}
        self.cuts[f"{name}.q_proj"] = self._cut(spec.projections[f"{name}.q_proj"])
        self.last[f"{name}.o_proj"] = True
        return replace(spec, heads=self.heads.setdefault(heads, replace(heads, count=count, kv_count=kv_count)))

    def _delta(self, spec: GatedDeltaNetSpec) -> GatedDeltaNetSpec:
        key_heads, keys = self._part(spec.key_heads, "recurrent key heads"), spec.key_heads * spec.key_dim
        cuts = dict.fromkeys(("in_proj_qkv", "conv1d"), self._cut(keys, keys, spec.values))
        cuts |= dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), self._cut(spec.value_heads))
        cuts["in_proj_z"] = self._cut(spec.values)
        self.cuts |= {f"{spec.name}.{part}": cut for part, cut in cuts.items()}
        self.last[f"{spec.name}.out_proj"] = True
        return replace(spec, key_heads=key_heads, value_heads=self._part(spec.value_heads, "recurrent value heads"))

    def _unit(self, name: str, width: int, adds_up: bool) -> int:
        self.cuts[f"{name}.gate_proj"] = self.cuts[f"{name}.up_proj"] = self._cut(width)
        self.last[f"{name}.down_proj"] = adds_up
        return self._part(width, "feed-forward columns")

    def _part(self, count: int, things: str) -> int:
        if count % self.ranks:
            raise ModelError(f"--tensor-parallel {self.ranks} cannot divide its {count} {things} evenly.")
        return count // self.ranks

    def _cut(self, *sizes: int) -> Cut:
        """An equal part of each of these, which lie side by side."""
        total, kept = 0, list[int]()
        for size in sizes:
            kept += range(total + size * self.rank // self.ranks, total + size * (self.rank + 1) // self.ranks)
            total += size
        return Cut(total, kept)
