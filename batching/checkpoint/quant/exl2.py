"""EXL2: rows sorted by importance, in runs of falling bit width, with scales that are themselves quantized."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from batching.checkpoint.quant.groups import Exl2Group, exl2_groups
from batching.ops.quantized import QuantizedMatrix, Run, unpack


def decode(tensors: Mapping[str, Tensor], inputs: int, config: Mapping[str, Any]) -> QuantizedMatrix:
    words = tensors["q_weight"]
    scale_levels = unpack(tensors["q_scale"].T, 4).T.float()
    scale_unit = tensors["q_scale_max"].float()[:, None] / 256
    scales = ((scale_levels + 1) ** 2 * scale_unit).half()

    groups = exl2_groups(tensors["q_groups"].tolist(), len(words))
    runs = []
    start = 0
    for stop in range(1, len(groups) + 1):
        first = groups[start]
        last = groups[stop - 1]
        if stop == len(groups) or not _continues_run(first, last, groups[stop]):
            runs.append(Run(first.bits, first.size, words[first.start : last.stop], scales[start:stop], None))
            start = stop
    order = tensors["q_invperm"].int().bitwise_and(0xFFFF).argsort().int()
    return QuantizedMatrix(tuple(runs), order, exl2=tensors)


def _continues_run(first: Exl2Group, last: Exl2Group, following: Exl2Group) -> bool:
    """A run ends at another bit width, before a larger group, or after a short one."""
    return following.bits == first.bits and following.size <= first.size <= last.size
