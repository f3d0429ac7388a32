"""Sampling of the next token, with penalties, temperature, top-k, top-p, min-p and top-a.

A draw is the token with the highest score plus Gumbel noise, where the noise is a hash of seed, position and token.
So a seeded reply depends neither on the rest of its batch nor on preemption, and the kernel makes the same draw as this
reference.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from batching.types.step import NO_TOKEN

IN_PROMPT, IN_REPLY = 1, 2
HASH_MULTIPLIERS = 0x7FEB352D, 0x846CA68B - (1 << 32)  # Chris Wellons's lowbias32, as signed numbers


class SamplingControls(NamedTuple):
    """These are one sequence's sampling parameters: a row of SamplerState.controls."""

    temperature: float  # 0 is greedy
    top_k: float  # 0 is off
    top_p: float
    min_p: float
    top_a: float
    repetition: float
    presence: float
    frequency: float
    adjusted: float  # whether the row's `offsets` and `seen` count


class SamplerState(NamedTuple):
    """A SamplerState is all that the sampler keeps on the device, with a row for each running sequence."""

    tokens: Tensor  # [rows, context]
    controls: Tensor  # [rows, Controls]
    seeds: Tensor  # [rows, 2]
    offsets: Tensor  # [rows, vocabulary]: the bias, less the presence and frequency penalties; -inf suppresses
    seen: Tensor  # [rows, vocabulary]: 0, IN_PROMPT or IN_REPLY


def sample(logits: Tensor, rows: Tensor, positions: Tensor, state: SamplerState, out: Tensor) -> None:
    """Samples a token for each of `rows` that is not negative, into `out` and into that row at its position.

    Logits that are not finite give NO_TOKEN.
    """
    for index, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
        if row < 0:
            continue
        controls = SamplingControls(*state.controls[row].tolist())
        scores = logits[index].float()
        if controls.adjusted:
            scores = _apply_penalties(scores, state, row, controls.repetition)
        token = int((scores.numpy() if scores.is_cpu else scores).argmax())  # only numpy's is vectorized
        top_score = scores[token]
        if not math.isfinite(top_score):
            out[index] = NO_TOKEN
            continue
        if controls.temperature:
            noise = _gumbel_noise(state.seeds[row], position, len(scores))
            token = _draw((scores - top_score) / controls.temperature, noise, controls)
        out[index] = token
        state.tokens[row, position] = token
        if controls.adjusted:
            is_new = int(state.seen[row, token]) != IN_REPLY
            state.offsets[row, token] = state.offsets[row, token] - controls.frequency - controls.presence * is_new
            state.seen[row, token] = IN_REPLY


def _apply_penalties(scores: Tensor, state: SamplerState, row: int, repetition: float) -> Tensor:
    if repetition != 1:
        penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(state.seen[row] > 0, penalized, scores)
    return scores + state.offsets[row]


def _draw(scores: Tensor, noise: Tensor, controls: SamplingControls) -> int:
    """`scores` peak at 0. Top-k comes first; the other filters measure probability among what it leaves."""
    if controls.top_k:
        kth_score = scores.topk(int(controls.top_k), sorted=False).values.min()
        scores = scores.masked_fill(scores < kth_score, -math.inf)
    masses = scores.exp()
    total = float(masses.sum())
    allowed = masses >= max(controls.min_p, controls.top_a / total)
    noisy = scores + noise
    while True:
        token = int(noisy.masked_fill(~allowed, -math.inf).argmax())
        # A draw outside the nucleus rules out itself and all below it. That is exact, and needs no sort.
        allowed = scores > scores[token]
        if controls.top_p == 1 or scores[token] == 0 or (masses * allowed).sum() < controls.top_p * total:
            return token


def _gumbel_noise(seed: Tensor, position: int, vocabulary: int) -> Tensor:
    key = _hash(_hash(seed[0] + _hash(seed.new_tensor(position))) ^ seed[1])
    bits = _hash(_hash(torch.arange(vocabulary, dtype=torch.int32, device=seed.device) + seed[0]) ^ key)
    uniform = ((bits & 0x7FFFFF).float() + 0.5) / (1 << 23)
    return -(-uniform.log()).log()


def _hash(x: Tensor) -> Tensor:
    # The masks make the shifts logical: torch has no unsigned 32-bit arithmetic.
    x = (x ^ (x >> 16 & 0xFFFF)) * HASH_MULTIPLIERS[0]
    x = (x ^ (x >> 15 & 0x1FFFF)) * HASH_MULTIPLIERS[1]
    return x ^ (x >> 16 & 0xFFFF)
