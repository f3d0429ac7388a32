"""ggml's IQ1, IQ2 and IQ3 types, which store an index into a grid for each four or eight weights.

Each decoder takes [outputs, blocks, bytes], and gives a run of 8 bits that holds the same weights exactly. That is
several times the file's size, so it serves as the kernels' reference and for a few rows of embeddings.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from batching.checkpoint.quant.packing import as_columns, pack_words
from batching.ops.ggml import grid_of
from batching.ops.quantized import Run


@cache  # a CUDA graph cannot capture the copy
def _grid(type_name: str, device: torch.device) -> Tensor:
    return grid_of(type_name).to(device)


def _entries(type_name: str, indices: Tensor) -> Tensor:
    """[outputs, blocks, 256] int8."""
    return _grid(type_name, indices.device)[indices.int()].flatten(2)


def _reinterpret(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each word, in order."""
    shifts = torch.arange(0, bits * count, bits, device=words.device, dtype=words.dtype)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def _with_parity(sevens: Tensor) -> Tensor:
    """The eighth sign makes the count of negative weights even."""
    parity = sevens ^ sevens >> 4
    parity = parity ^ parity >> 2
    return (sevens | (parity ^ parity >> 1) << 7).byte()


def _signed(magnitudes: Tensor, signs: Tensor) -> Tensor:
    return torch.where(_fields(signs, 1, 8).bool(), -magnitudes, magnitudes)


def _run(values: Tensor, small_scales: Tensor, block_scale: Tensor, unit: float) -> Run:
    """A group's scale is twice its small scale plus one, times the block's."""
    scales = (2 * small_scales + 1) * (_reinterpret(block_scale, torch.float16).float() * unit)
    return Run(8, 256 // scales.shape[-1], pack_words(values.view(torch.uint8) ^ 128, 8), as_columns(scales))


def _with_packed_signs(type_name: str, indices: Tensor, words: Tensor, factor: Tensor, unit: float) -> Run:
    """A word holds the signs of 32 weights, and above them their small scale."""
    values = _signed(_entries(type_name, indices), _with_parity(_fields(words, 7, 4)))
    return _run(values, words >> 28 & 15, factor, unit)


def _iq2_xxs(blocks: Tensor) -> Run:
    factor, rest = blocks.split([2, 64], -1)
    indices, words = (part.flatten(2) for part in rest.unflatten(-1, (8, 8)).split(4, -1))
    return _with_packed_signs("IQ2_XXS", indices, _reinterpret(words, torch.int32), factor, 1 / 8)


def _iq3_xxs(blocks: Tensor) -> Run:
    factor, indices, words = blocks.split([2, 64, 32], -1)
    return _with_packed_signs("IQ3_XXS", indices, _reinterpret(words, torch.int32), factor, 1 / 4)


def _iq2_xs(blocks: Tensor) -> Run:
    factor, codes, scales = blocks.split([2, 64, 8], -1)
    codes = _reinterpret(codes, torch.int16)
    values = _signed(_entries("IQ2_XS", codes & 511), _with_parity(codes >> 9 & 127))
    return _run(values, _fields(scales, 4, 2), factor, 1 / 8)


def _iq2_s(blocks: Tensor) -> Run:
    factor, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], -1)
    values = _signed(_entries("IQ2_S", low | _fields(high, 2, 4).int() << 8), signs)
    return _run(values, _fields(scales, 4, 2), factor, 1 / 8)


def _iq3_s(blocks: Tensor) -> Run:
    factor, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], -1)
    values = _signed(_entries("IQ3_S", low | _fields(high, 1, 8).int() << 8), signs)
    return _run(values, _fields(scales, 4, 2), factor, 1)


def _in_eighths(indices: Tensor, lowered: Tensor) -> Tensor:
    """IQ1's entries are -1, 0 or 1, and each group moves them up or down by an eighth."""
    entries = torch.unflatten(_entries("IQ1_S", indices), -1, (lowered.shape[-1], -1))
    return (8 * entries + (1 - 2 * lowered.char())[..., None]).flatten(2)


def _iq1_s(blocks: Tensor) -> Run:
    factor, low, words = blocks.split([2, 32, 16], -1)
    words = _reinterpret(words, torch.int16)
    values = _in_eighths(low | _fields(words, 3, 4) << 8, words < 0)
    return _run(values, words >> 12 & 7, factor, 1 / 8)


def _iq1_m(blocks: Tensor) -> Run:
    low, high, words = blocks.split([32, 16, 8], -1)
    high = _fields(high, 4, 2)
    values = _in_eighths(low | (high & 7).int() << 8, high >> 3)
    small_scales = _fields(_reinterpret(words, torch.int16), 3, 4)
    top_nibbles = words[..., 1::2] >> 4  # which hold the block's scale
    block_scale = top_nibbles[..., ::2] | top_nibbles[..., 1::2] << 4
    return _run(values, small_scales, block_scale, 1 / 8)


DECODERS: dict[str, Callable[[Tensor], Run]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
