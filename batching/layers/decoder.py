"""The decoder: blocks around a residual stream."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from batching.layers.embeddings import Embeddings
from batching.layers.forward import Block, ForwardBatch, ForwardContext
from batching.layers.linear import Adapt, Linear
from batching.layers.rope import Rope, Rotation
from batching.layers.specs import DecoderConfig, Heads
from batching.ops.kernels import Kernels
from batching.vision.tower import Tower


@dataclass(frozen=True, slots=True)
class LayerInputs:
    """Gemma 4's second embedding of a token, which has a part for each layer."""

    embeddings: Embeddings
    projection: Linear
    norm: Tensor

    def __call__(self, tokens: Tensor, x: Tensor, eps: float, kernels: Kernels, adapt: Adapt | None) -> Tensor:
        projected = self.projection(self.projection.arrange(x), adapt).mul_(x.shape[1] ** -0.5).view(-1, len(self.norm))
        normed = kernels.add_norm(projected, None, self.norm, eps, None).view(len(x), -1, len(self.norm))
        return normed.add_(self.embeddings(tokens, kernels).view(normed.shape)).mul_(0.5**0.5)


@dataclass(frozen=True, slots=True)
class Layers:
    """Those on one device."""

    config: DecoderConfig
    dtype: torch.dtype
    ropes: Mapping[Heads, Rope]
    blocks: tuple[Block, ...]
    linears: Mapping[tuple[str, ...], Linear]  # by their names

    def run(
        self, x: Tensor, layer_inputs: Tensor | None, batch: ForwardBatch, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        """From [tokens, hidden] to the last block's output, and the residual that does not hold it yet."""
        positions = batch.positions if batch.rope_positions is None else batch.rope_positions
        rotations = {heads: _rotation(self.ropes[heads], positions, kernels) for heads in batch.page_tables}
        step = ForwardContext(kernels, batch, rotations, torch.zeros_like(x), layer_inputs, self.config.eps)
        for block in self.blocks:
            x = block(x, step)
        return x, step.residual


@dataclass(frozen=True, slots=True)
class Decoder(Layers):
    embeddings: Embeddings
    layer_inputs: LayerInputs | None
    norm: Tensor
    head: Linear
    tower: Tower | None = None

    def inputs_of_layers(self, tokens: Tensor, x: Tensor, batch: ForwardBatch, kernels: Kernels) -> Tensor | None:
        return self.layer_inputs(tokens, x, self.config.eps, kernels, batch.adapt) if self.layer_inputs else None

    def final_states(self, x: Tensor, residual: Tensor, wanted: Tensor | None, kernels: Kernels) -> Tensor:
        """Of the `wanted` tokens, or of all."""
        if wanted is not None:
            x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
        return kernels.add_norm(x, residual, self.norm, self.config.eps, None)

    def logits(self, states: Tensor) -> Tensor:
        logits, cap = self.head(self.head.arrange(states)), self.config.logit_cap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits


def _rotation(rope: Rope, positions: Tensor, kernels: Kernels) -> Rotation:
    if rope.sharpening:  # the kernel makes no gain for the queries
        return rope.at(positions)
    return Rotation(kernels.rope_table(positions, rope.frequencies, rope.gain), None)
