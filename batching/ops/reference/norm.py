"""RMSNorm, fused with the residual's addition or with a gate."""

import torch.nn.functional as F
from torch import Tensor

from batching.layers.specs import SILU
from batching.ops.reference.activation import activate


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    """Adds `x` to `residual` in place, if there is one, and returns the sum's norm with its columns in `order`.

    `weight` is float32, since some families store the weight minus one.
    """
    total = x if residual is None else residual.add_(x)
    normed = F.rms_norm(total.float(), weight.shape, weight, eps).to(x.dtype)
    return normed if order is None else normed.index_select(1, order)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    """The norm of each head of `x`, [tokens, heads * head_dim], times the SiLU of `gate`, with columns in `order`."""
    normed = add_norm(x.view(-1, len(weight)), None, weight, eps, None).view(x.shape)
    return activate(gate, normed, SILU, order)
