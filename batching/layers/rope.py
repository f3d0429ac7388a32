"""RoPE's frequencies under each scaling.

Two scalings (dynamic and longrope) depend on the length of the sequence. Cached keys cannot change, so they take the
length of the served context.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.errors import ModelError
from batching.layers.specs import AttentionSpec, DecoderConfig, Heads
from batching.ops.reference.rope import rope_table
from batching.settings import Loading

Json = Mapping[str, Any]
# From the unscaled frequencies, the parameters, and the native and served contexts, to the frequencies and the gain
# on cosines and sines.
Scaling = Callable[[Tensor, Json, int, int], tuple[Tensor, float]]


def _raise_base(frequencies: Tensor, alpha: float) -> Tensor:
    """NTK scaling: the slowest frequency falls by `alpha`, and the fastest stays."""
    return frequencies / torch.pow(alpha, torch.linspace(0, 1, len(frequencies), dtype=frequencies.dtype))


def _dynamic(frequencies: Tensor, rope: Json, native: int, context: int) -> tuple[Tensor, float]:
    excess = max(0.0, context / native - 1)
    return _raise_base(frequencies, 1 + rope["factor"] * excess), 1.0


def _llama3(frequencies: Tensor, rope: Json, native: int, context: int) -> tuple[Tensor, float]:
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1)), 1.0


def _yarn(frequencies: Tensor, rope: Json, native: int, context: int) -> tuple[Tensor, float]:
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor", native / original)

    def pair_that_makes(turns: float) -> float:
        return len(frequencies) * math.log(original / (turns * math.tau), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, factor))

    low, high = pair_that_makes(rope.get("beta_fast", 32)), pair_that_makes(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    slowed = (torch.arange(len(frequencies), dtype=frequencies.dtype) - low) / (high - low or 0.001)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    default_gain = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1)), rope.get("attention_factor", default_gain)


def _longrope(frequencies: Tensor, rope: Json, native: int, context: int) -> tuple[Tensor, float]:
    original = rope["original_max_position_embeddings"]
    factor = max(1, rope.get("factor", native / original))
    divisors = torch.tensor(rope["long_factor" if context > original else "short_factor"])
    return frequencies / divisors, rope.get("attention_factor", math.sqrt(1 + math.log(factor, original)))


def _proportional(frequencies: Tensor, rope: Json, native: int, context: int) -> tuple[Tensor, float]:
    """The slower pairs stand still."""
    moving = torch.arange(len(frequencies)) < int(rope["partial_rotary_factor"] * len(frequencies))
    return frequencies * moving / rope.get("factor", 1), 1.0


SCALINGS: dict[str, Scaling] = {
    "default": lambda frequencies, rope, native, context: (frequencies, 1.0),
    "none": lambda frequencies, rope, native, context: (frequencies * 0, 1.0),  # a layer without RoPE
    "linear": lambda frequencies, rope, native, context: (frequencies / rope["factor"], 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    # A GGUF file has the result of a scaling in place of its parameters.
    "divided": lambda frequencies, rope, native, context: (frequencies / torch.tensor(rope["divisors"]), 1.0),
}


class Rotation(NamedTuple):
    turns: Tensor  # as `rope_store` takes them
    query_gain: Tensor | None  # [tokens, 1, 1]


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor
    gain: float
    # Ministral sharpens its queries with each multiple of the original context.
    sharpening: float
    original_context: int

    def at(self, positions: Tensor) -> Rotation:
        """[tokens], or [tokens, pairs] where each pair has a position of its own."""
        turns = rope_table(positions, self.frequencies, self.gain)
        if not self.sharpening:
            return Rotation(turns, None)
        return Rotation(
            turns, (positions // self.original_context).log1p().mul_(self.sharpening).add_(1)[:, None, None]
        )


def make_ropes(config: DecoderConfig, settings: Loading, context: int) -> dict[Heads, Rope]:
    kinds = dict.fromkeys(block.heads for block in config.blocks if isinstance(block, AttentionSpec))
    return {heads: _rope(heads, config.native_context, settings, context) for heads in kinds}


def _rope(heads: Heads, native: int, settings: Loading, context: int) -> Rope:
    rope, kind = heads.rope, heads.rope["rope_type"]
    if kind not in SCALINGS:
        raise ModelError(f"Its RoPE scaling, {kind!r}, is not one of {', '.join(SCALINGS)}.")
    turned = heads.dim if kind == "proportional" else int(heads.dim * rope["partial_rotary_factor"])
    exponents = torch.arange(0, turned, 2, dtype=torch.float64) / turned
    try:
        frequencies, gain = SCALINGS[kind](rope["rope_theta"] ** -exponents, rope, native, context)
    except KeyError as missing:
        raise ModelError(f"Its RoPE scaling, {kind!r}, has no {missing} in config.json.") from None
    frequencies = (_raise_base(frequencies, settings.rope_alpha) / settings.rope_scale).float()
    return Rope(frequencies, gain, rope.get("llama_4_scaling_beta", 0.0), rope["original_max_position_embeddings"])
