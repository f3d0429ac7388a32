"""AWQ: four bits with zero points, as in GPTQ, but a word holds eight outputs of one input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.quant.packing import as_words, bit_fields, group_size, in_slices, side_by_side
from batching.errors import ModelError
from batching.ops.quantized import Quantized, Run


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    words, zeros, scales = (side_by_side(tensors[part]) for part in ("qweight", "qzeros", "scales"))
    if len(words) != inputs or scales.shape != (len(zeros), 8 * words.shape[1]) or zeros.shape[1] != words.shape[1]:
        raise ModelError(f"Its weights, scales and zero points make no AWQ matrix of {inputs} inputs.")
    size = group_size(inputs, len(scales))

    def transpose(chosen: slice) -> Run:
        packed = slice(chosen.start // 8, chosen.stop // 8)
        return Run(
            4, size, as_words(_by_output(words[:, packed]), 4), scales[:, chosen], _by_output(zeros[:, packed]).T
        )

    return Quantized((in_slices(8 * words.shape[1], inputs, transpose),), None)


def _by_output(words: Tensor) -> Tensor:
    """[rows, outputs / 8] to [outputs, rows]. A word holds its four even outputs first."""
    # [nibble, word, row, half, byte] to [word, byte, nibble, half, row]
    nibbles = bit_fields(words.T.flatten().contiguous().view(torch.uint8).view(-1, len(words), 2, 2), 4)
    return nibbles.permute(1, 4, 0, 3, 2).flatten(0, 3)
