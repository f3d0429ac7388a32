"""The decoder: blocks of attention and feed-forward around a residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batching.model.linear import Linear
from batching.ops.batch import Batch, LayerCache
from batching.ops.kernels import Kernels
from batching.ops.rope import HeadNorm


@dataclass(frozen=True, slots=True)
class Step:
    """What the blocks of one forward pass share."""

    kernels: Kernels
    batch: Batch
    rotation: Tensor
    residual: Tensor
    eps: float

    def enter(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        """Add the last block's output to the residual, and project its norm."""
        return linear(self.kernels.add_norm(x, self.residual, norm, self.eps, linear.order))


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Tensor
    qkv: Linear
    head_norm: HeadNorm | None
    out: Linear
    window: int

    def __call__(self, x: Tensor, cache: LayerCache, step: Step) -> Tensor:
        qkv = step.enter(x, self.norm, self.qkv)
        queries = step.kernels.rope_store(qkv, step.rotation, self.head_norm, cache, step.batch)
        return self.out(self.out.arrange(step.kernels.attend(queries, cache, step.batch, self.window)))


@dataclass(frozen=True, slots=True)
class FeedForward:
    norm: Tensor
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(step.kernels.activate(step.enter(x, self.norm, self.gate_up), self.down.order))


@dataclass(frozen=True, slots=True)
class Decoder:
    embeddings: Tensor
    layers: tuple[tuple[Attention, FeedForward], ...]
    norm: Tensor
    head: Linear
    frequencies: Tensor
    rope_gain: float
    eps: float

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embeddings.index_select(0, tokens).to(self.norm.dtype)

    def forward(
        self, x: Tensor, wanted: Tensor, caches: Sequence[LayerCache], batch: Batch, kernels: Kernels
    ) -> Tensor:
        """From embeddings, [tokens, hidden], to the logits of the `wanted` tokens."""
        angles = torch.outer(batch.positions, self.frequencies)
        rotation = torch.stack((angles.cos(), angles.sin()), dim=1).mul_(self.rope_gain)
        step = Step(kernels, batch, rotation, torch.zeros_like(x), self.eps)
        for (attention, feed_forward), cache in zip(self.layers, caches, strict=True):
            x = feed_forward(attention(x, cache, step), step)
        x, residual = x.index_select(0, wanted), step.residual.index_select(0, wanted)
        return self.head(kernels.add_norm(x, residual, self.norm, self.eps, self.head.order))
