"""GPTQ: one bit width, with a scale and a zero point for each group."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant.config import qweight_layout
from batching.checkpoint.quant.packing import flatten_experts, group_size, sort_by_group
from batching.errors import ModelError
from batching.ops.quantized import QuantizedMatrix, Run, unpack

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # by bit width


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    words = flatten_experts(tensors["qweight"])
    packed_zeros = flatten_experts(tensors["qzeros"])
    scales = flatten_experts(tensors["scales"])
    # The shapes give the bit width and group size, which a config may set layer by layer.
    bits = len(words) * 32 // inputs
    if bits not in (2, 3, 4, 8) or words.dtype != torch.int32:
        raise ModelError(f"{len(words)} rows of {words.dtype} are no GPTQ matrix of {inputs} inputs.")
    groups = tensors.get("g_idx")
    size = group_size(inputs, len(scales)) if groups is None else max(1, int((groups == 0).sum()))
    zeros = _zero_points(packed_zeros, bits, stored_minus_one=qweight_layout(config) == "gptq")
    is_symmetric = bool((zeros == 1 << (bits - 1)).all())
    return sort_by_group(Run(bits, size, words, scales.half(), None if is_symmetric else zeros), groups)


def _zero_points(words: Tensor, bits: int, stored_minus_one: bool) -> Tensor:
    if not stored_minus_one:
        return unpack(words.T, bits).T
    if bits == 3:
        return (unpack(words.T, bits).T + 1) & 7
    # The one was taken from the whole word, so a zero point of 0 borrowed from its neighbour.
    return unpack((words + _ONE_IN_EACH_FIELD[bits]).T, bits).T
