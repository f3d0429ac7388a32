"""The samplers that the kernel lacks. They run eagerly, and none waits for the device."""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from batching.settings import Sampling

_DRY_DEPTH = 48  # tokens of a repeat that count, beyond the allowed ones
_MOST_PENALTY = 1e4  # float16 must hold it
_NEVER = 2.0  # as a probability


class Cuts(NamedTuple):
    """One row's numbers for `dropped`."""

    temperature: float
    sigmas: float
    top_k: float
    top_p: float
    min_p: float
    top_a: float
    typical_p: float
    xtc_threshold: float

    @classmethod
    def at(cls, sampling: Sampling, seed: int, position: int) -> "Cuts":
        excludes = sampling.xtc_probability and random.Random(position << 64 | seed).random() < sampling.xtc_probability
        return cls(
            1 if sampling.temperature_last else sampling.temperature,
            sampling.top_n_sigma,
            sampling.top_k if 0 < sampling.top_k < 1 << 31 else math.inf,
            sampling.top_p if sampling.top_p < 1 else _NEVER,
            sampling.min_p,
            sampling.top_a,
            sampling.typical_p if 0 < sampling.typical_p < 1 else _NEVER,
            sampling.xtc_threshold if excludes else _NEVER,
        )


def penalize(logits: Tensor, tokens: Tensor, sampling: Sampling, breakers: Tensor) -> None:
    """In place, on one row. `tokens` are its prompt and reply, and `breakers` has a flag for each token id."""
    if (factor := sampling.repetition_penalty) != 1:
        recent = tokens[-max(sampling.repetition_range, 0) :].long()
        scores = logits[recent]
        logits[recent] = torch.where(scores > 0, scores / factor, scores * factor)
    if sampling.has_dry:
        recent, allowed = tokens[-max(sampling.dry_penalty_last_n, 0) :].long(), sampling.dry_allowed_length
        lengths = _repeat_lengths(recent, breakers, min(len(recent), allowed + _DRY_DEPTH))
        penalties = (sampling.dry_multiplier * sampling.dry_base ** (lengths - allowed)).clamp_(max=_MOST_PENALTY)
        penalties.masked_fill_((lengths < max(allowed, 1)) | breakers[recent[1:]], 0)
        logits -= penalties.new_zeros(len(logits)).scatter_reduce_(0, recent[1:], penalties, "amax")


def _repeat_lengths(tokens: Tensor, breakers: Tensor, most: int) -> Tensor:
    """For each token but the last: how many tokens, ending with it, are the same as those at the very end."""
    runs = torch.nn.functional.pad(tokens, (most - 1, 0), value=-1).unfold(0, most, 1)
    ending = runs[-1].masked_fill(breakers[runs[-1]], -2)  # so a breaker matches nothing
    places = torch.arange(1, most + 1, dtype=torch.uint8, device=tokens.device)
    return most - ((runs[:-1] != ending) * places).amax(dim=1).float()


def dropped(scores: Tensor, cuts: Tensor, typical: bool) -> Tensor:
    """A flag for each of `scores`, [rows, vocabulary]. `cuts` is [rows, Cuts]. `typical`: whether any row has it."""
    temperature, sigmas, top_k, top_p, min_p, top_a, typical_p, xtc_threshold = cuts.T[:, :, None]
    scores, order = (scores / temperature).sort(dim=1, descending=True, stable=True)
    ranks = torch.arange(scores.shape[1], device=scores.device)

    known = scores.masked_fill(scores.isinf(), math.nan)
    deviation = (known - known.nanmean(dim=1, keepdim=True)).square_().nanmean(dim=1, keepdim=True).sqrt_()
    scores.masked_fill_((sigmas > 0) & (scores < scores[:, :1] - sigmas * deviation) | (ranks >= top_k), -math.inf)

    masses = scores.softmax(dim=1)
    least = masses[:, :1] * torch.maximum(min_p, top_a * masses[:, :1])
    scores.masked_fill_(((masses.cumsum(dim=1) - masses >= top_p) | (masses < least)) & (ranks > 0), -math.inf)

    if typical:
        masses = scores.softmax(dim=1)
        distances = (masses.log() + torch.special.entr(masses).sum(dim=1, keepdim=True)).abs_()
        ordered, nearest = distances.sort(dim=1)
        needed = (masses.gather(1, nearest).cumsum(dim=1)[:, :-1] < typical_p).sum(dim=1, keepdim=True)
        scores.masked_fill_(distances > ordered.gather(1, needed), -math.inf)

    gone = scores == -math.inf
    likely = (scores.softmax(dim=1) >= xtc_threshold) & ~gone
    gone |= likely & (ranks < (likely * ranks).amax(dim=1, keepdim=True))
    return torch.empty_like(gone).scatter_(1, order, gone)
