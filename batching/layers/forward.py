"""What the blocks of one forward pass share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from batching.layers.linear import Adapt, Linear
from batching.layers.rope import Rotation
from batching.layers.specs import SILU, Heads
from batching.ops.batch import Batch, LayerCache
from batching.ops.kernels import REFERENCE_KERNELS, Kernels
from batching.ops.reference.gated_delta_net import DeltaCache
from batching.ops.reference.moe import Routes


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """Where a step's tokens sit in the caches, which are found by the names of their blocks."""

    batches: Mapping[Heads, Batch]
    pages: Mapping[str, LayerCache]
    spans: Tensor  # as `convolve` takes them; zeros without recurrent layers
    states: Mapping[str, DeltaCache]
    has_prompts: bool
    rope_positions: Tensor | None = None  # where they are not the batches': [tokens], or [tokens, pairs]
    adapt: Adapt | None = None  # only if some token has an adapter
    real_tokens: Tensor | None = None  # only in a padded step: the count of tokens before the padding


@dataclass(frozen=True, slots=True)
class ForwardContext:
    kernels: Kernels
    placement: ForwardBatch
    rotations: Mapping[Heads, Rotation]
    residual: Tensor
    layer_inputs: Tensor | None  # [tokens, layers, width]
    eps: float

    def enter(self, x: Tensor, norm: Tensor, order: Tensor | None = None) -> Tensor:
        """Add the last block's output to the residual, and return the sum's norm."""
        return self.kernels.add_norm(x, self.residual, norm, self.eps, order)

    def project(self, x: Tensor, norm: Tensor, linear: Linear) -> Tensor:
        return self.multiply(linear, self.enter(x, norm, linear.order))

    def multiply(self, linear: Linear, ordered: Tensor) -> Tensor:
        return linear(ordered, self.placement.adapt)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.kernels.add_norm(x, None, weight, self.eps, None)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, order: Tensor | None) -> Tensor:
        """Where there is no fused kernel, the two that it stands for still beat plain torch."""
        if self.kernels.gated_norm is not REFERENCE_KERNELS.gated_norm:
            return self.kernels.gated_norm(x, gate, weight, self.eps, order)
        normed = self.norm(x.view(-1, len(weight)), weight).view(len(x), -1)
        return self.kernels.activate(gate, normed, SILU, order)

    def route(self, logits: Tensor, top_k: int, renormalize: bool, gains: Tensor | None) -> Routes:
        if self.placement.real_tokens is None:
            return self.kernels.route(logits, top_k, renormalize, gains)
        return self.kernels.route(logits, top_k, renormalize, gains, self.placement.real_tokens)


# From the last block's output to its own, neither of which the residual holds yet.
Block = Callable[[Tensor, ForwardContext], Tensor]
