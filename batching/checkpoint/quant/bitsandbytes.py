"""bitsandbytes. In 4 bits, a matrix is one long row of indexes into a codebook, in blocks that each have a scale."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant import scaled
from batching.errors import ModelError
from batching.ops.quantized import Quantized, Run

STATES = "weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"


def decode_4bit(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    pairs, scales = tensors["weight"].flatten().view(torch.uint8), tensors["weight.absmax"]
    try:
        state = json.loads(bytes(next(tensors[name] for name in STATES if name in tensors).tolist()))
        (outputs, inputs), block = state["shape"], state["blocksize"]
        if "nested_offset" in state:  # double quantization: the scales are stored in the same way, in 8 bits
            factors = tensors["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = tensors["weight.nested_quant_map"][scales.int()] * factors + state["nested_offset"]
    except (StopIteration, ValueError, KeyError):
        raise ModelError("Its bitsandbytes quant_state is missing or damaged.") from None
    if inputs % 8 or 2 * len(pairs) != outputs * inputs or len(scales) != -(-outputs * inputs // block):
        raise ModelError(f"{len(pairs)} bytes and {len(scales)} scales make no rows of {inputs} inputs in whole words.")

    size = math.gcd(inputs, block)  # a block may continue in the next row
    scales = scales.repeat_interleave(block // size)[: outputs * inputs // size].view(outputs, -1)
    words = (pairs >> 4).bitwise_or_(pairs << 4).view(outputs, -1).view(torch.int32)
    return Quantized((Run(4, size, words.T, scales.T, codebook=tuple(tensors["weight.quant_map"].tolist())),), None)


def decode_8bit(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    if "weight_format" in tensors and tensors["weight_format"].any():
        raise ModelError("Its bitsandbytes weights are tiled for one kind of GPU. Download a 4-bit copy instead.")
    return scaled.decode_int8({"weight": tensors["weight"], "weight_scale": tensors["SCB"] / 127}, inputs, config)
