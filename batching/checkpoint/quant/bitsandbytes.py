"""bitsandbytes. In 4 bits, a matrix is one long row of indexes into a codebook, in blocks that each have a scale."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant import scaled
from batching.errors import ModelError
from batching.ops.quantized import QuantizedMatrix, Run

# One of these holds JSON text.
QUANT_STATE_PARTS = "weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"


def decode_4bit(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    pairs = tensors["weight"].flatten().view(torch.uint8)  # two weights to a byte, the first in the high nibble
    scales = tensors["weight.absmax"]
    try:
        state_bytes = next(tensors[part] for part in QUANT_STATE_PARTS if part in tensors)
        state = json.loads(bytes(state_bytes.tolist()))
        outputs, inputs = state["shape"]
        block_size = state["blocksize"]
        if "nested_offset" in state:  # double quantization: the scales are stored in the same way, in 8 bits
            factors = tensors["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = tensors["weight.nested_quant_map"][scales.int()] * factors + state["nested_offset"]
    except (StopIteration, ValueError, KeyError):
        raise ModelError("Its bitsandbytes quant_state is missing or damaged.") from None
    weight_count = outputs * inputs
    if inputs % 8 or 2 * len(pairs) != weight_count or len(scales) != math.ceil(weight_count / block_size):
        raise ModelError(f"{len(pairs)} bytes and {len(scales)} scales make no rows of {inputs} inputs in whole words.")

    group_size = math.gcd(inputs, block_size)  # a block may continue in the next row
    scales = scales.repeat_interleave(block_size // group_size)[: weight_count // group_size].view(outputs, -1)
    low_nibble_first = (pairs >> 4).bitwise_or_(pairs << 4)
    words = low_nibble_first.view(outputs, -1).view(torch.int32)
    codebook = tuple(tensors["weight.quant_map"].tolist())
    return QuantizedMatrix((Run(4, group_size, words.T, scales.T, codebook=codebook),), None)


def decode_8bit(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    if "weight_format" in tensors and tensors["weight_format"].any():
        raise ModelError("Its bitsandbytes weights are tiled for one kind of GPU. Download a 4-bit copy instead.")
    return scaled.decode_int8({"weight": tensors["weight"], "weight_scale": tensors["SCB"] / 127}, inputs, config)
