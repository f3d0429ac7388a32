"""The two recurrences of a Gated DeltaNet: a short causal convolution, and the gated delta rule.

For each value head, with unit queries q and keys k, a state S of [key_dim, value_dim] takes these steps for a token:
S *= decay; S += outer(k, strength * (v - k @ S)); out = q @ S / sqrt(key_dim).
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_TOKENS = 64


class DeltaCache(NamedTuple):
    recent: Tensor  # [slots, conv_width - 1, channels]: the last inputs of the convolution
    matrices: Tensor  # [slots, value_heads, key_dim, value_dim] float32


class Decay(NamedTuple):
    """A token's decay is exp(rate * softplus(its input + bias))."""

    rates: Tensor  # [value_heads] float32, negative
    biases: Tensor


def convolve(x: Tensor, weight: Tensor, recent: Tensor, spans: Tensor) -> Tensor:
    """The SiLU of the convolution of `x`, [tokens, channels], with `weight`, [conv_width, channels].

    `spans` has, for each sequence, its first token, its count of tokens, its slot, its position, and a count of guessed
    tokens, which follow the others and leave the slot as it is. At position 0 the slot holds another's state, which
    counts as zeros. A count of 0 is padding.
    """
    out = x.new_zeros(x.shape)
    for tokens, known, slots, fresh in _alike(spans):
        count, before = tokens.shape[1], recent.index_select(0, slots).index_fill_(0, fresh, 0)
        inputs = torch.cat((before, x[tokens]), dim=1)
        recent.index_copy_(0, slots, inputs[:, known : known + before.shape[1]])
        total = inputs[:, :count] * weight[0]
        for tap in range(1, len(weight)):
            total.addcmul_(inputs[:, tap : tap + count], weight[tap])
        out[tokens] = F.silu(total).to(x.dtype)
    return out


def delta_rule(qkv: Tensor, controls: Tensor, decay: Decay, matrices: Tensor, spans: Tensor, prompts: bool) -> Tensor:
    """[tokens, value_heads * value_dim].

    `controls` holds the inputs of each head's strength, then of its decay. With `prompts`, nothing is guessed.
    """
    _, heads, key_dim, value_dim = matrices.shape
    keyed, v = qkv.float().tensor_split([-heads * value_dim], dim=1)
    keyed, v = keyed.unflatten(1, (-1, key_dim)), v.unflatten(1, (heads, value_dim))
    keyed = keyed * keyed.square().sum(dim=2, keepdim=True).add_(1e-6).rsqrt_()
    q, k = keyed.repeat_interleave(2 * heads // keyed.shape[1], dim=1).chunk(2, dim=1)
    strength, log_decay = controls.float().chunk(2, dim=1)
    strength, log_decay = strength.sigmoid(), decay.rates * F.softplus(log_decay + decay.biases)

    out: Tensor = v.new_zeros(v.shape)

    def take(state: Tensor, chunk: Tensor) -> None:
        parts = (part[chunk].transpose(1, 2) for part in (q, k, v, strength[..., None], log_decay[..., None]))
        mixed = _advance(state.flatten(0, 1), *(part.flatten(0, 1) for part in parts))
        out[chunk] = mixed.unflatten(0, (-1, heads)).transpose(1, 2)

    for tokens, known, slots, fresh in _alike(spans):
        state = matrices.index_select(0, slots).index_fill_(0, fresh, 0)
        for chunk in tokens[:, :known].split(_CHUNK_TOKENS, dim=1):
            take(state, chunk)
        matrices.index_copy_(0, slots, state)
        if tokens.shape[1] > known:
            take(state, tokens[:, known:])
    return out.flatten(1).mul_(key_dim**-0.5).to(qkv.dtype)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
    """Take a chunk's steps at once, in place. Each argument after the state is [heads, tokens, n]."""
    if k.shape[1] == 1:
        state *= log_decay.exp()
        return q @ state.baddbmm_(k.mT, strength * (v - k @ state))
    so_far = log_decay.cumsum(dim=1)
    between = (so_far - so_far.mT).clamp_(max=0).exp_().tril_()  # from token j to token i
    # Each token's update depends on the earlier ones', which makes a triangular system.
    wanted = strength * (v - so_far.exp() * (k @ state))
    updates = torch.linalg.solve_triangular(strength * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    out: Tensor = so_far.exp() * (q @ state) + (between * (q @ k.mT)) @ updates
    state.mul_(so_far[:, -1:].exp()).baddbmm_(k.mT * between[:, -1:], updates)
    return out


def _alike(spans: Tensor) -> Iterator[tuple[Tensor, int, Tensor, Tensor]]:
    """For sequences with equal counts: their tokens, how many are known, their slots, and which are at position 0."""
    by_count = defaultdict(list)
    for span in spans.tolist():
        if span[1]:
            by_count[span[1], span[4]].append(span)
    for (count, guessed), alike in by_count.items():
        firsts, _, slots, positions, _ = torch.tensor(alike, device=spans.device).T
        tokens = firsts[:, None] + torch.arange(count + guessed, device=spans.device)
        yield tokens, count, slots, (positions == 0).nonzero()[:, 0]
