"""The two recurrences of a Gated DeltaNet: a short causal convolution, and the gated delta rule.

For each value head, with unit queries q and keys k, a state S of [key_dim, value_dim] takes these steps for a token:
S *= decay; S += outer(k, beta * (v - k @ S)); out = q @ S / sqrt(key_dim).

Both take `spans`, with a row for each sequence: its first token, its count of tokens, its state slot, its position, and
a count of draft tokens, which follow the others and leave the slot as it is. At position 0 the slot holds another
sequence's state, which counts as zeros. A count of 0 is padding.

What draft tokens would do to the slot goes into a journal, from which `accept_drafts` applies those that stand.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_TOKENS = 64


class DraftJournal(NamedTuple):
    """A DraftJournal holds each draft token's steps, at the token's index in its batch.

    The step of a state is S = S * decay + outer(key, update), so replaying it needs no weights.
    """

    inputs: Tensor  # [tokens, channels]: of the convolution
    keys: Tensor  # [tokens, key_heads, key_dim] float32, not normalized
    updates: Tensor  # [tokens, value_heads, value_dim] float32, divided by the key's length
    decays: Tensor  # [tokens, value_heads] float32


class DeltaCache(NamedTuple):
    """A DeltaCache holds one layer's recurrent state, with a slot for each sequence."""

    conv_states: Tensor  # [slots, conv_width - 1, channels]: the last inputs of the convolution
    recurrent_states: Tensor  # [slots, value_heads, key_dim, value_dim] float32
    journal: DraftJournal | None = None


class Decay(NamedTuple):
    """A token's decay is exp(rate * softplus(its input + bias))."""

    rates: Tensor  # [value_heads] float32, negative
    biases: Tensor


class SequenceGroup(NamedTuple):
    """A SequenceGroup is the sequences with equal counts of tokens and of draft tokens, computed together."""

    tokens: Tensor  # [sequences, tokens]: indices into the step
    committed: int  # how many of each one's are not draft tokens
    slots: Tensor
    starting: Tensor  # the indices of the sequences that are at position 0

    @property
    def draft_tokens(self) -> Tensor:
        return self.tokens[:, self.committed :]

    def read(self, states: Tensor) -> Tensor:
        return states.index_select(0, self.slots).index_fill_(0, self.starting, 0)


def convolve(
    x: Tensor,
    weight: Tensor,
    recent: Tensor,
    spans: Tensor,
    journal: DraftJournal | None = None,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    """The convolution of `x`, [tokens, channels], with `weight`, [conv_width, channels], and by default its SiLU."""
    out = x.new_zeros(x.shape)
    kept = recent.shape[1]
    for group in sequence_groups(spans):
        count = group.tokens.shape[1]
        inputs = torch.cat((group.read(recent), x[group.tokens]), dim=1)
        recent.index_copy_(0, group.slots, inputs[:, group.committed : group.committed + kept])
        total = inputs[:, :count] * weight[0]
        for tap in range(1, len(weight)):
            total.addcmul_(inputs[:, tap : tap + count], weight[tap])
        if bias is not None:
            total += bias
        out[group.tokens] = (F.silu(total) if silu else total).to(x.dtype)
        if journal and group.draft_tokens.numel():
            journal.inputs[group.draft_tokens] = x[group.draft_tokens]
    return out


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    decay: Decay,
    states: Tensor,
    spans: Tensor,
    has_prefill: bool,
    journal: DraftJournal | None = None,
) -> Tensor:
    """[tokens, value_heads * value_dim].

    `gates` holds the inputs of each head's beta, then of its decay. In a step that `has_prefill`, draft tokens follow
    only a count of 1.
    """
    _, heads, key_dim, value_dim = states.shape
    qk, v = qkv.float().tensor_split([-heads * value_dim], dim=1)
    v = v.unflatten(1, (heads, value_dim))
    qk = qk.unflatten(1, (-1, key_dim))
    scales = qk.square().sum(dim=2, keepdim=True).add_(1e-6).rsqrt_()
    heads_per_key = 2 * heads // qk.shape[1]
    q, k = (qk * scales).repeat_interleave(heads_per_key, dim=1).chunk(2, dim=1)
    beta_input, decay_input = gates.float().chunk(2, dim=1)
    beta = beta_input.sigmoid()[..., None]
    log_decay = (decay.rates * F.softplus(decay_input + decay.biases))[..., None]

    out: Tensor = v.new_zeros(v.shape)

    def run_chunk(state: Tensor, tokens: Tensor) -> Tensor:
        """Returns the tokens' updates."""
        by_head = [part[tokens].transpose(1, 2).flatten(0, 1) for part in (q, k, v, beta, log_decay)]
        result, updates = _advance(state.flatten(0, 1), *by_head)
        out[tokens] = result.unflatten(0, (-1, heads)).transpose(1, 2)
        return torch.unflatten(updates, 0, (-1, heads)).transpose(1, 2)

    for group in sequence_groups(spans):
        state = group.read(states)
        for chunk in group.tokens[:, : group.committed].split(_CHUNK_TOKENS, dim=1):
            run_chunk(state, chunk)
        states.index_copy_(0, group.slots, state)
        drafts = group.draft_tokens
        if not drafts.numel():
            continue
        updates = run_chunk(state, drafts)
        if journal:
            key_scales = scales.chunk(2, dim=1)[1].repeat_interleave(heads_per_key, dim=1)
            journal.keys[drafts] = qk.chunk(2, dim=1)[1][drafts]
            journal.updates[drafts] = updates * key_scales[drafts]
            journal.decays[drafts] = log_decay[drafts][..., 0].exp()
    return out.flatten(1).mul_(key_dim**-0.5).to(qkv.dtype)


def accept_drafts(recent: Tensor, states: Tensor, journal: DraftJournal, spans: Tensor, accepted: Tensor) -> None:
    """Each sequence's slot takes in its first `accepted` draft tokens, in all layers.

    Here the states and the journal have the layer as a first dimension.
    """
    for (first, count, slot, _, draft_count), standing in zip(spans.tolist(), accepted.tolist(), strict=True):
        tokens = range(first + count, first + count + min(standing, draft_count))
        for token in tokens:
            recent[:, slot] = torch.cat((recent[:, slot, 1:], journal.inputs[:, token, None]), dim=1)
            if not states.numel():  # a block that only convolves
                continue
            keys = journal.keys[:, token].repeat_interleave(states.shape[2] // journal.keys.shape[2], dim=1)
            states[:, slot] *= journal.decays[:, token, :, None, None]
            states[:, slot] += keys[..., None] * journal.updates[:, token, :, None]


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a chunk's steps at once, in place, and returns its outputs and updates.

    Each argument after the state is [heads, tokens, n].
    """
    if k.shape[1] == 1:
        state *= log_decay.exp()
        updates = beta * (v - k @ state)
        state.baddbmm_(k.mT, updates)
        return q @ state, updates
    cumulative = log_decay.cumsum(dim=1)
    decay_between = (cumulative - cumulative.mT).clamp_(max=0).exp_().tril_()  # from token j to token i
    # Each token's update depends on the earlier ones', which makes a triangular system.
    system = beta * decay_between * (k @ k.mT)
    deltas = beta * (v - cumulative.exp() * (k @ state))
    updates = torch.linalg.solve_triangular(system, deltas, upper=False, unitriangular=True)
    out: Tensor = cumulative.exp() * (q @ state) + (decay_between * (q @ k.mT)) @ updates
    state.mul_(cumulative[:, -1:].exp()).baddbmm_(k.mT * decay_between[:, -1:], updates)
    return out, updates


def sequence_groups(spans: Tensor) -> Iterator[SequenceGroup]:
    by_counts = defaultdict(list)
    for first, count, slot, position, draft_count in spans.tolist():
        if count:
            by_counts[count, draft_count].append((first, slot, position))
    for (count, draft_count), members in by_counts.items():
        firsts, slots, positions = torch.tensor(members, device=spans.device).T
        tokens = firsts[:, None] + torch.arange(count + draft_count, device=spans.device)
        yield SequenceGroup(tokens, count, slots, starting=(positions == 0).nonzero()[:, 0])
