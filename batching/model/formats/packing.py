"""From the layouts of files, which mostly hold one row for each output, to the columns of a `Run`."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.ops.quantized import Run

# The codebook of MXFP4: a sign, two bits of exponent and one of mantissa.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_SLICE_WEIGHTS = 1 << 23


def as_columns(rows: Tensor) -> Tensor:
    """[outputs, ...] to [the rest, outputs]."""
    return rows.flatten(1).T


def as_words(fields: Tensor, bits: int) -> Tensor:
    """[outputs, ...] of uint8 fields to a run's words. It does what `pack` does, eight fields at a time."""
    stream = fields.flatten(1).contiguous()
    if bits < 8:
        eights = stream.view(torch.int64)
        for lane, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
            eights = eights & low | (eights & ~low) >> lane * (8 - bits)
        stream = eights.view(torch.uint8).unflatten(1, (-1, 8))[..., :bits].flatten(1).contiguous()
    return stream.view(torch.int32).T


def powers_of_two(exponents: Tensor) -> Tensor:
    """MXFP4's scales, which are the exponent field of a float."""
    return (exponents.view(torch.uint8).short() << 7).view(torch.bfloat16)


def slices(outputs: int, inputs: int) -> list[slice]:
    """Of outputs, small enough that temporary tensors do not matter."""
    step = max(1, _SLICE_WEIGHTS // inputs)
    return [slice(start, start + step) for start in range(0, outputs, step)]


def in_slices(outputs: int, inputs: int, decode: Callable[[slice], Run]) -> Run:
    """One run from a function that decodes some of its outputs."""
    whole = None
    for chosen in slices(outputs, inputs):
        part = decode(chosen)
        whole = whole or part.map(lambda tensor: tensor.new_empty(len(tensor), outputs))
        for name, tensor in whole.tensors.items():
            tensor[:, chosen] = part.tensors[name]
    assert whole is not None
    return whole
