"""Mamba2's selective scan, and the norm after it. Spans and the journal are as in gated_delta_net.py.

For each head, with x, B and C from the convolution, a state S of [state_dim, head_dim] takes these steps for a token:
dt = softplus(its input + bias); S = S * exp(dt * rate) + outer(B, dt * x); out = C @ S + skip * x.
A group of heads shares B and C.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.reference.gated_delta_net import DraftJournal, sequence_groups


class StateSpace(NamedTuple):
    """A StateSpace holds a Mamba2 layer's parameters for each head, in float32."""

    rates: Tensor  # A, which is negative
    biases: Tensor  # of dt
    skips: Tensor  # D


def selective_scan(
    xbc: Tensor,
    dt: Tensor,
    space: StateSpace,
    states: Tensor,
    spans: Tensor,
    has_prefill: bool,
    journal: DraftJournal | None = None,
) -> Tensor:
    """[tokens, heads * head_dim]. `xbc` holds x, B and C side by side, and `dt` is [tokens, heads]."""
    _, heads, state_dim, head_dim = states.shape
    x, bc = xbc.float().tensor_split([heads * head_dim], dim=1)
    x = x.unflatten(1, (heads, head_dim))
    b, c = bc.unflatten(1, (-1, state_dim)).chunk(2, dim=1)
    heads_per_group = heads // b.shape[1]
    steps = F.softplus(dt.float() + space.biases)
    decays = (steps * space.rates).exp()
    updates = steps[..., None] * x

    out: Tensor = x * space.skips[:, None]
    for group in sequence_groups(spans):
        state = group.read(states)
        for index, tokens in enumerate(group.tokens.T):
            keys, queries = (part[tokens].repeat_interleave(heads_per_group, dim=1) for part in (b, c))
            state.mul_(decays[tokens, :, None, None]).addcmul_(keys[..., None], updates[tokens, :, None])
            out[tokens] += (queries[:, :, None] @ state)[:, :, 0]
            if index + 1 == group.committed:
                states.index_copy_(0, group.slots, state)
        drafts = group.draft_tokens
        if journal and drafts.numel():
            journal.keys[drafts] = b[drafts]
            journal.updates[drafts] = updates[drafts]
            journal.decays[drafts] = decays[drafts]
    return out.flatten(1).to(xbc.dtype)


def gated_group_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """`x` times the SiLU of `gate`, normed in that many groups of columns. `weight` spans all groups."""
    gated = (x.float() * F.silu(gate.float())).unflatten(1, (groups, -1))
    normed = torch.rms_norm(gated, gated.shape[2:], eps=eps).flatten(1)
    return normed.mul_(weight).to(x.dtype)
