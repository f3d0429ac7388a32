"""The feed-forward block's gate."""

import torch.nn.functional as F
from torch import Tensor


def activate(gate_up: Tensor, order: Tensor | None) -> Tensor:
    """silu(gate) * up, with its columns in `order`."""
    gate, up = gate_up.chunk(2, dim=1)
    gated = F.silu(gate).mul_(up)
    return gated if order is None else gated.index_select(1, order)
