"""AWQ: four bits with zero points, as in GPTQ, but a word holds eight outputs of one input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant.packing import bit_fields, decode_in_slices, flatten_experts, group_size, pack_words
from batching.errors import ModelError
from batching.ops.quantized import QuantizedMatrix, Run


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    words = flatten_experts(tensors["qweight"])
    zeros = flatten_experts(tensors["qzeros"])
    scales = flatten_experts(tensors["scales"])
    outputs = 8 * words.shape[1]
    if len(words) != inputs or scales.shape != (len(zeros), outputs) or zeros.shape[1] != words.shape[1]:
        raise ModelError(f"Its weights, scales and zero points make no AWQ matrix of {inputs} inputs.")
    size = group_size(inputs, len(scales))

    def repack(chosen: slice) -> Run:
        chosen_words = slice(chosen.start // 8, chosen.stop // 8)
        fields = _unpack_outputs(words[:, chosen_words])
        zero_points = _unpack_outputs(zeros[:, chosen_words]).T
        return Run(4, size, pack_words(fields, 4), scales[:, chosen], zero_points)

    return QuantizedMatrix((decode_in_slices(outputs, inputs, repack),), None)


def _unpack_outputs(words: Tensor) -> Tensor:
    """[rows, outputs / 8] to [outputs, rows]. A word holds its four even outputs first."""
    data = words.T.flatten().contiguous().view(torch.uint8).view(-1, len(words), 2, 2)
    nibbles = bit_fields(data, 4)
    # [nibble, word, row, half, byte] to [word, byte, nibble, half, row]
    return nibbles.permute(1, 4, 0, 3, 2).flatten(0, 3)
