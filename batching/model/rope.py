"""RoPE's frequencies under each scaling.

Two scalings (dynamic and longrope) depend on the length of the sequence. Cached keys cannot change, so they take the
length of the served context.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from batching.errors import ModelError
from batching.families import DecoderConfig
from batching.settings import Loading

# From the unscaled frequencies, the config and the context, to the frequencies and the gain on cosines and sines.
Scaling = Callable[[Tensor, DecoderConfig, int], tuple[Tensor, float]]


def _raise_base(frequencies: Tensor, alpha: float) -> Tensor:
    """NTK scaling: the slowest frequency falls by `alpha`, and the fastest stays."""
    return frequencies / torch.pow(alpha, torch.linspace(0, 1, len(frequencies), dtype=frequencies.dtype))


def _dynamic(frequencies: Tensor, config: DecoderConfig, context: int) -> tuple[Tensor, float]:
    excess = max(0.0, context / config.native_context - 1)
    return _raise_base(frequencies, 1 + config.rope["factor"] * excess), 1.0


def _llama3(frequencies: Tensor, config: DecoderConfig, context: int) -> tuple[Tensor, float]:
    rope = config.rope
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1)), 1.0


def _yarn(frequencies: Tensor, config: DecoderConfig, context: int) -> tuple[Tensor, float]:
    rope, original = config.rope, config.rope["original_max_position_embeddings"]
    factor = rope.get("factor", config.native_context / original)

    def pair_that_makes(turns: float) -> float:
        return len(frequencies) * math.log(original / (turns * math.tau), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, factor))

    low, high = pair_that_makes(rope.get("beta_fast", 32)), pair_that_makes(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, config.head_dim - 1)
    slowed = (torch.arange(len(frequencies), dtype=frequencies.dtype) - low) / (high - low or 0.001)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    default_gain = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1)), rope.get("attention_factor", default_gain)


def _longrope(frequencies: Tensor, config: DecoderConfig, context: int) -> tuple[Tensor, float]:
    rope, original = config.rope, config.rope["original_max_position_embeddings"]
    factor = max(1, rope.get("factor", config.native_context / original))
    divisors = torch.tensor(rope["long_factor" if context > original else "short_factor"])
    return frequencies / divisors, rope.get("attention_factor", math.sqrt(1 + math.log(factor, original)))


SCALINGS: dict[str, Scaling] = {
    "default": lambda frequencies, config, context: (frequencies, 1.0),
    "linear": lambda frequencies, config, context: (frequencies / config.rope["factor"], 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_frequencies(config: DecoderConfig, settings: Loading, context: int) -> tuple[Tensor, float]:
    kind = config.rope["rope_type"]
    if kind not in SCALINGS:
        raise ModelError(f"Its RoPE scaling, {kind!r}, is not one of {', '.join(SCALINGS)}.")
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
    try:
        frequencies, gain = SCALINGS[kind](config.rope["rope_theta"] ** -exponents, config, context)
    except KeyError as missing:
        raise ModelError(f"Its RoPE scaling, {kind!r}, has no {missing} in config.json.") from None
    return (_raise_base(frequencies, settings.rope_alpha) / settings.rope_scale).float(), gain
