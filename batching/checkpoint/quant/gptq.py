"""GPTQ: one width, with a scale and a zero point for each group."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant.config import qweight_layout
from batching.checkpoint.quant.packing import group_size, in_order, side_by_side
from batching.errors import ModelError
from batching.ops.quantized import Quantized, Run, unpack

_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    # The shapes give width and group size, which a config may set layer by layer.
    words, zeros, scales = (side_by_side(tensors[part]) for part in ("qweight", "qzeros", "scales"))
    bits = len(words) * 32 // inputs
    if bits not in (2, 3, 4, 8) or words.dtype != torch.int32:
        raise ModelError(f"{len(words)} rows of {words.dtype} are no GPTQ matrix of {inputs} inputs.")
    groups = tensors.get("g_idx")
    size = group_size(inputs, len(scales)) if groups is None else max(1, int((groups == 0).sum()))
    zeros = _zero_points(zeros, bits, stored_minus_one=qweight_layout(config) == "gptq")
    symmetric = bool((zeros == 1 << (bits - 1)).all())
    return in_order(Run(bits, size, words, scales.half(), None if symmetric else zeros), groups)


def _zero_points(words: Tensor, bits: int, stored_minus_one: bool) -> Tensor:
    if not stored_minus_one:
        return unpack(words.T, bits).T
    if bits == 3:
        return (unpack(words.T, bits).T + 1) & 7
    # The one was taken from the whole word, so a zero point of 0 borrowed from its neighbour.
    return unpack((words + _ONES[bits]).T, bits).T
