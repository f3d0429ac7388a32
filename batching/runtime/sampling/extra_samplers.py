"""The samplers that the kernel lacks: DRY, a ranged repetition penalty, top-n-sigma, typical-p and XTC.

They run eagerly, and none waits for the device.
"""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from batching.settings import Sampling

_DRY_DEPTH = 48  # tokens of a repeat that count, beyond the allowed ones
_MOST_PENALTY = 1e4  # float16 must hold it
_NEVER = 2.0  # as a probability
_FIXED_POINT_ONE = 2.0**48


class Truncation(NamedTuple):
    """A Truncation holds one row's parameters for `truncation_mask`."""

    temperature: float
    top_n_sigma: float
    top_k: float
    top_p: float
    min_p: float
    top_a: float
    typical_p: float
    xtc_threshold: float

    @classmethod
    def at(cls, sampling: Sampling, seed: int, position: int) -> "Truncation":
        """Whether XTC acts is drawn anew for each position."""
        xtc_acts = False
        if sampling.xtc_probability:
            xtc_acts = random.Random(position << 64 | seed).random() < sampling.xtc_probability
        return cls(
            temperature=1 if sampling.temperature_last else sampling.temperature,
            top_n_sigma=sampling.top_n_sigma,
            top_k=sampling.top_k if 0 < sampling.top_k < 1 << 31 else math.inf,
            top_p=sampling.top_p if sampling.top_p < 1 else _NEVER,
            min_p=sampling.min_p,
            top_a=sampling.top_a,
            typical_p=sampling.typical_p if 0 < sampling.typical_p < 1 else _NEVER,
            xtc_threshold=sampling.xtc_threshold if xtc_acts else _NEVER,
        )


def apply_penalties(logits: Tensor, tokens: Tensor, sampling: Sampling, dry_breakers: Tensor) -> None:
    """In place, on one row. `tokens` are its prompt and reply, and `dry_breakers` has a flag for each token id."""
    if sampling.repetition_penalty != 1:
        _apply_repetition_penalty(logits, _last(tokens, sampling.repetition_range), sampling.repetition_penalty)
    if sampling.has_dry:
        _apply_dry(logits, _last(tokens, sampling.dry_penalty_last_n), sampling, dry_breakers)


def _last(tokens: Tensor, count: int) -> Tensor:
    """All of them, unless `count` is positive."""
    return tokens[-max(count, 0) :].long()


def _apply_repetition_penalty(logits: Tensor, tokens: Tensor, factor: float) -> None:
    scores = logits[tokens]
    logits[tokens] = torch.where(scores > 0, scores / factor, scores * factor)


def _apply_dry(logits: Tensor, tokens: Tensor, sampling: Sampling, breakers: Tensor) -> None:
    """Penalize each token that would extend a repeat, exponentially in the repeat's length."""
    allowed = sampling.dry_allowed_length
    lengths = _repeat_lengths(tokens, breakers, min(len(tokens), allowed + _DRY_DEPTH))
    next_tokens = tokens[1:]
    penalties = (sampling.dry_multiplier * sampling.dry_base ** (lengths - allowed)).clamp_(max=_MOST_PENALTY)
    penalties.masked_fill_((lengths < max(allowed, 1)) | breakers[next_tokens], 0)
    logits -= penalties.new_zeros(len(logits)).scatter_reduce_(0, next_tokens, penalties, "amax")


def _repeat_lengths(tokens: Tensor, breakers: Tensor, longest: int) -> Tensor:
    """For each token but the last: how many tokens, ending with it, are the same as those at the very end."""
    windows = torch.nn.functional.pad(tokens, (longest - 1, 0), value=-1).unfold(0, longest, 1)
    ending = windows[-1].masked_fill(breakers[windows[-1]], -2)  # so a breaker matches nothing
    columns = torch.arange(1, longest + 1, dtype=torch.uint8, device=tokens.device)
    last_mismatch = ((windows[:-1] != ending) * columns).amax(dim=1)
    return longest - last_mismatch.float()


def truncation_mask(scores: Tensor, parameters: Tensor, has_typical_p: bool) -> Tensor:
    """Flags the `scores`, [rows, vocabulary], that may not be sampled. `parameters` has a Truncation for each row."""
    temperature, top_n_sigma, top_k, top_p, min_p, top_a, typical_p, xtc_threshold = parameters.T[:, :, None]
    scores, order = (scores / temperature).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(scores.shape[1], device=scores.device)

    scores.masked_fill_(_below_n_sigma(scores, top_n_sigma) | (ranks >= top_k), -math.inf)
    scores.masked_fill_(_improbable(scores, top_p, min_p, top_a) & (ranks > 0), -math.inf)
    if has_typical_p:
        scores.masked_fill_(_atypical(scores, typical_p), -math.inf)

    # XTC removes all tokens above its threshold but the least likely.
    removed = scores == -math.inf
    likely = (scores.softmax(dim=1) >= xtc_threshold) & ~removed
    last_likely = (likely * ranks).amax(dim=1, keepdim=True)
    removed |= likely & (ranks < last_likely)
    return torch.empty_like(removed).scatter_(1, order, removed)


# These take scores in descending order.


def _below_n_sigma(scores: Tensor, top_n_sigma: Tensor) -> Tensor:
    finite = scores.masked_fill(scores.isinf(), math.nan)
    sigma = (finite - finite.nanmean(dim=1, keepdim=True)).square_().nanmean(dim=1, keepdim=True).sqrt_()
    return (top_n_sigma > 0) & (scores < scores[:, :1] - top_n_sigma * sigma)


def _improbable(scores: Tensor, top_p: Tensor, min_p: Tensor, top_a: Tensor) -> Tensor:
    probs = scores.softmax(dim=1)
    top_prob = probs[:, :1]
    outside_nucleus = _cumulative(probs) - probs >= top_p
    return outside_nucleus | (probs < top_prob * torch.maximum(min_p, top_a * top_prob))


def _atypical(scores: Tensor, typical_p: Tensor) -> Tensor:
    probs = scores.softmax(dim=1)
    entropy = torch.special.entr(probs).sum(dim=1, keepdim=True)
    distances: Tensor = (probs.log() + entropy).abs_()
    sorted_distances, order = distances.sort(dim=1)
    last_kept = (_cumulative(probs.gather(1, order))[:, :-1] < typical_p).sum(dim=1, keepdim=True)
    return distances > sorted_distances.gather(1, last_kept)


def _cumulative(probs: Tensor) -> Tensor:
    """In fixed point, since CUDA's running sum of floats may round differently from run to run."""
    return (probs * _FIXED_POINT_ONE).long().cumsum(dim=1) / _FIXED_POINT_ONE
