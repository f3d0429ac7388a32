"""Sends each token to its experts, and mixes what they return."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    """A slot is one token's visit to one expert: token t has slots t * top_k and up."""

    experts: Tensor  # [tokens, top_k] int32; -1 is no expert
    weights: Tensor  # [tokens, top_k] float32


def route(
    logits: Tensor, top_k: int, renormalize: bool, gains: Tensor | None, real_tokens: Tensor | None = None
) -> Routes:
    """The likeliest experts under a softmax of `logits`, [tokens, experts]. `gains` scales each expert's weight.

    Tokens from `real_tokens`, [1], on are padding. They get no expert, so that no weights are read for them.
    """
    # Of equal logits the first wins. A row of padding may hold NaN, which counts as the lowest.
    comparable = logits.masked_fill(logits.isnan(), -torch.inf)
    experts = comparable.argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    weights = logits.softmax(dim=1, dtype=torch.float32).gather(1, experts)
    if renormalize:
        weights /= weights.sum(dim=1, keepdim=True)
    if gains is not None:
        weights = weights * gains[experts]
    if real_tokens is not None:
        is_padding = torch.arange(len(logits), device=logits.device)[:, None] >= real_tokens
        experts, weights = experts.masked_fill(is_padding, -1), weights.masked_fill(is_padding, 0)
    return Routes(experts.int(), weights)


def combine(slots: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    """[slots, hidden] to [tokens, hidden], plus a shared expert's output times the sigmoid of its [tokens, 1] gate."""
    mixed = (slots.view(*routes.weights.shape, -1) * routes.weights[:, :, None]).sum(dim=1)
    mixed.masked_fill_(routes.experts[:, :1] < 0, 0)  # a token has all its experts or none, and then undefined slots
    if shared is not None and shared_gate is not None:
        mixed += shared * shared_gate.float().sigmoid()
    return mixed.to(slots.dtype)
