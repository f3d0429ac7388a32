"""EXL2: rows sorted by importance, in runs of falling width, with scales that are themselves quantized."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from batching.ops.quantized import Quantized, Run, unpack


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> Quantized:
    words = tensors["q_weight"]
    levels = unpack(tensors["q_scale"].T, 4).T.float()
    scales = ((levels + 1) ** 2 * (tensors["q_scale_max"].float()[:, None] / 256)).half()

    groups: list[int] = tensors["q_groups"].tolist()
    widths, starts = groups[::2], [*(start & 0xFFFF for start in groups[1::2]), len(words)]
    sizes = [(end - start) * 32 // bits for bits, start, end in zip(widths, starts, starts[1:], strict=False)]
    runs, first = [], 0
    for end in range(1, len(widths) + 1):
        # A run ends at another width, before a larger group, or after a short one.
        if (
            end == len(widths)
            or widths[end] != widths[first]
            or sizes[end] > sizes[first]
            or sizes[end - 1] < sizes[first]
        ):
            runs.append(Run(widths[first], sizes[first], words[starts[first] : starts[end]], scales[first:end], None))
            first = end
    return Quantized(tuple(runs), tensors["q_invperm"].int().bitwise_and(0xFFFF).argsort().int(), exl2=tensors)
