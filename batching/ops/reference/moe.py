"""MoE routing: picks each token's top-k experts, and sums what they return."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    """Routes are the router's choices. A slot is a token paired with one expert: token t's start at t * top_k."""

    experts: Tensor  # [tokens, top_k] int32; -1 is no expert
    weights: Tensor  # [tokens, top_k] float32


def route(
    logits: Tensor, top_k: int, renormalize: bool, expert_scales: Tensor | None, real_tokens: Tensor | None = None
) -> Routes:
    """The likeliest experts under a softmax of `logits`, [tokens, experts]. `expert_scales` multiply their weights.

    Tokens from `real_tokens`, [1], on are padding. They get no expert, so that no weights are read for them.
    """
    # Of equal logits the first wins. A row of padding may hold NaN, which counts as the lowest.
    comparable = logits.masked_fill(logits.isnan(), -torch.inf)
    experts = comparable.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    weights = logits.softmax(dim=1, dtype=torch.float32).gather(1, experts)
    if renormalize:
        weights /= weights.sum(dim=1, keepdim=True)
    if expert_scales is not None:
        weights = weights * expert_scales[experts]
    if real_tokens is not None:
        is_padding = torch.arange(len(logits), device=logits.device)[:, None] >= real_tokens
        experts = experts.masked_fill(is_padding, -1)
        weights = weights.masked_fill(is_padding, 0)
    return Routes(experts.int(), weights)


def combine(slots: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    """[slots, hidden] to [tokens, hidden], plus a shared expert's output times the sigmoid of its [tokens, 1] gate."""
    total = (slots.view(*routes.weights.shape, -1) * routes.weights[:, :, None]).sum(dim=1)
    total.masked_fill_(routes.experts[:, :1] < 0, 0)  # a token has all its experts or none, and then undefined slots
    if shared is not None and shared_gate is not None:
        total += shared * shared_gate.float().sigmoid()
    return total.to(slots.dtype)
