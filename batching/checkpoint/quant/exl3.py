"""EXL3: a trellis code between two Hadamard transforms. ops/trellis.py describes it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant.packing import bit_fields
from batching.errors import ModelError
from batching.ops.quantized import QuantizedMatrix
from batching.ops.trellis import BLOCK, TILE, WIDTHS, Codebook, Trellis

# A tensor of such a name says which codebook a matrix has. What it holds means nothing.
_CODEBOOK_MARKERS = {"mcg": Codebook.MCG, "mul1": Codebook.MUL1}
OPTIONAL_PARTS = "suh", "svh", "su", "sv", *_CODEBOOK_MARKERS


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    """The result still has the file's padding of outputs."""
    tiles = tensors["trellis"]
    input_scales = _scales(tensors, "su")
    output_scales = _scales(tensors, "sv")
    if tiles.dtype != torch.int16 or tiles.dim() != 3 or tiles.shape[2] / TILE not in WIDTHS:
        raise ModelError(f"A trellis of shape {tuple(tiles.shape)} in {tiles.dtype} has none of EXL3's widths.")
    stored_inputs = TILE * tiles.shape[0]
    stored_outputs = TILE * tiles.shape[1]
    if stored_inputs != math.ceil(inputs / BLOCK) * BLOCK or stored_outputs % BLOCK:
        raise ModelError(f"A trellis of {stored_inputs} by {stored_outputs} is no EXL3 matrix of {inputs} inputs.")
    if input_scales.shape != (stored_inputs,) or output_scales.shape != (stored_outputs,):
        raise ModelError(f"Its scales are not one for each of {stored_inputs} inputs and {stored_outputs} outputs.")

    codebooks = [codebook for marker, codebook in _CODEBOOK_MARKERS.items() if marker in tensors]
    if len(codebooks) > 1:
        raise ModelError("It names two codebooks.")
    codebook = codebooks[0] if codebooks else Codebook.THREE_INST
    trellis = Trellis(tiles.transpose(0, 1), input_scales, output_scales, codebook, inputs, (range(stored_outputs),))
    return QuantizedMatrix(trellis, None)


def _scales(tensors: Mapping[str, Tensor], side: str) -> Tensor:
    if f"{side}h" in tensors:
        return tensors[f"{side}h"].half()
    if side not in tensors:
        raise ModelError(f"Its trellis has no {side}h tensor beside it.")
    # Early files hold only signs, a bit each.
    is_negative = bit_fields(tensors[side].view(torch.uint8), 1).T.flatten()
    return 1 - 2 * is_negative.half()
