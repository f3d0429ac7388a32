"""AWQ: four bits with zero points, as in GPTQ, but a word holds eight outputs of one input."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from batching.model.formats.packing import as_words, group_size, in_slices, side_by_side
from batching.ops.quantized import Quantized, Run, unpack


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    words, zeros, scales = (side_by_side(tensors[part]) for part in ("qweight", "qzeros", "scales"))
    size = group_size(inputs, len(scales))

    def transpose(chosen: slice) -> Run:
        packed = slice(chosen.start // 8, chosen.stop // 8)
        return Run(
            4, size, as_words(_by_output(words[:, packed]), 4), scales[:, chosen], _by_output(zeros[:, packed]).T
        )

    return Quantized((in_slices(8 * words.shape[1], inputs, transpose),), None)


def _by_output(words: Tensor) -> Tensor:
    """[rows, outputs / 8] to [outputs, rows]. A word holds its four even outputs first."""
    return unpack(words.T, 4).unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
