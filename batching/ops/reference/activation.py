"""Gated activations: in the MLP, and on the output of attention and of recurrent layers."""

import torch.nn.functional as F
from torch import Tensor

from batching.layers.specs import Activation


def activate(gate: Tensor, up: Tensor, activation: Activation, order: Tensor | None) -> Tensor:
    """activation(gate) * up, with its columns in `order`. `gate` may be a view of [tokens, heads, head_dim]."""
    gate = gate.flatten(1)
    kind, sharpness, limit = activation
    if kind == "clamped":
        gate = gate.clamp(max=limit)
        gated = gate * (gate * sharpness).sigmoid_() * up.clamp(-limit, limit).add_(1)
    elif kind == "gelu":
        gated = F.gelu(gate, approximate="tanh").mul_(up)
    elif kind == "silu":
        gated = F.silu(gate).mul_(up)
    else:
        gated = gate.sigmoid().mul_(up)
    return gated.contiguous() if order is None else gated.index_select(1, order)
