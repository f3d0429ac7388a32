"""RMS norm with the residual."""

import torch.nn.functional as F
from torch import Tensor


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    """Add `x` to `residual` in place, and return the sum's norm with its columns in `order`."""
    normed = F.rms_norm(residual.add_(x), weight.shape, weight, eps)
    return normed if order is None else normed.index_select(1, order)
