"""Attention over the paged cache."""

import torch
from torch import Tensor

from batching.layers.forward import ForwardContext
from batching.layers.specs import Activation, AttentionSpec
from batching.layers.weight_loader import WeightLoader
from batching.ops.reference.rope import HeadNorms, Projected

_SIGMOID = Activation("sigmoid")


class Attention:
    def __init__(self, spec: AttentionSpec, load: WeightLoader) -> None:
        name, heads, hidden = spec.name, spec.heads, load.config.hidden
        self._spec, self._widths = spec, list(spec.projections.values())
        self._norm = load.norm(spec.norm)
        self.qkv = load.linear(hidden, spec.projections)
        self.out = load.linear(heads.count * heads.dim, {f"{name}.o_proj": hidden})
        self._sinks = load.keep(load.checkpoint.read(f"{name}.sinks", heads.count)) if spec.sinks else None
        self._head_norms = HeadNorms(
            load.norm(f"{name}.q_norm", heads.dim) if spec.head_norm else None,
            load.norm(f"{name}.k_norm", heads.dim) if spec.head_norm and not spec.borrows else None,
            load.keep(torch.ones(heads.dim)) if spec.value_norm else None,
            load.config.eps,
        )

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        spec, heads, kernels = self._spec, self._spec.heads, step.kernels
        cache, batch = step.batch.kv_caches[spec.borrows or spec.name], step.batch.attention_metadata[heads]
        asking, *stored = step.add_norm_linear(x, self._norm, self.qkv).split(self._widths, dim=1)
        asking, stored = asking.unflatten(1, (heads.count, -1)), [part.unflatten(1, (-1, heads.dim)) for part in stored]
        projected = Projected(asking[:, :, : heads.dim], *stored[:1], *stored[-1:])

        turns, query_gain = step.rotations[heads]
        queries = kernels.rope_store(projected, turns, self._head_norms, cache, batch)
        if query_gain is not None:
            queries *= query_gain
        mixed = kernels.attend(queries, cache, batch, heads.scale, self._sinks)
        if spec.gated:
            return step.linear(self.out, kernels.activate(asking[:, :, heads.dim :], mixed, _SIGMOID, self.out.order))
        return step.linear(self.out, self.out.arrange(mixed))
