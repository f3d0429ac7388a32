"""From the layouts of files, which mostly hold one row for each output, to the columns of a `Run`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.errors import ModelError
from batching.ops.quantized import Matrix, Quantized, Run, unpack

_SLICE_WEIGHTS = 1 << 22


def as_columns(rows: Tensor) -> Tensor:
    """[outputs, ...] to [the rest, outputs]."""
    return rows.flatten(1).T


def side_by_side(stack: Tensor) -> Tensor:
    """[experts, rows, outputs] to [rows, experts * outputs]. One matrix stays as it is."""
    return stack.movedim(-2, 0).flatten(1)


def group_size(inputs: int, groups: int) -> int:
    """A power of two, or all the inputs."""
    size = inputs if groups == 1 else 1 << (-(-inputs // groups) - 1).bit_length()
    if -(-inputs // size) != groups:
        raise ModelError(f"{groups} scales make no equal groups of {inputs} inputs.")
    return size


def in_order(run: Run, groups: Tensor | None) -> Quantized:
    """`groups` is a g_idx: each input's group. Under act-order, the rows are sorted so that a group's are adjacent."""
    if groups is None:
        return Quantized((run,), None)
    regular = torch.arange(run.rows, device=groups.device) // run.group_size
    if torch.equal(groups.long(), regular):
        return Quantized((run,), None)
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order].long(), regular):
        raise ModelError("Its g_idx makes groups of unequal size.")

    def sort(chosen: slice) -> Run:
        part = run.columns(chosen)
        return replace(part, words=as_words(unpack(part.words, run.bits)[order].T, run.bits))

    return Quantized((in_slices(run.words.shape[1], run.rows, sort),), order.int())


def bit_fields(data: Tensor, bits: int) -> Tensor:
    """[...] of uint8 to [8 / bits, ...], lowest bits first. Shifting bytes is slow on a CPU, so eight go at a time."""
    flat = data.flatten()
    eights = F.pad(flat, (0, -len(flat) % 8)).view(torch.int64)
    shifted = eights >> torch.arange(0, 8, bits, device=data.device)[:, None]
    return shifted.view(torch.uint8).bitwise_and_((1 << bits) - 1)[:, : len(flat)].view(-1, *data.shape)


def as_words(fields: Tensor, bits: int) -> Tensor:
    """[outputs, ...] of uint8 fields to a run's words. It does what `pack` does, eight fields at a time."""
    stream = fields.flatten(1).contiguous()
    if bits < 8:
        eights = stream.view(torch.int64)
        for lane, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
            eights = (eights & ~low).bitwise_right_shift_(lane * (8 - bits)).bitwise_or_(eights & low)
        stream = eights.view(torch.uint8).unflatten(1, (-1, 8))[..., :bits].flatten(1).contiguous()
    return stream.view(torch.int32).T


def powers_of_two(exponents: Tensor) -> Tensor:
    """MXFP4's scales, which are the exponent field of a float."""
    return (exponents.view(torch.uint8).short() << 7).view(torch.bfloat16)


def slices(outputs: int, inputs: int) -> list[slice]:
    """Of outputs, small enough that temporary tensors do not matter."""
    step = max(8, _SLICE_WEIGHTS // inputs // 8 * 8)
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


def joined(pieces: list[Matrix], outputs: int) -> list[Matrix]:
    """Pieces of experts with `outputs` each, without padding, and as one piece if they are alike."""
    pieces = [
        piece.columns(slice(outputs)) if isinstance(piece, Quantized) and piece.outputs % outputs else piece
        for piece in pieces
    ]
    alike = [each for each in pieces if isinstance(each, Quantized) and each.order is None and len(each.runs) == 1]
    if not 1 < len(alike) == len(pieces) or len({piece.layout for piece in alike}) > 1:
        return pieces
    runs = [piece.runs[0] for piece in alike]
    tensors: dict[str, Any] = {name: torch.cat([run.tensors[name] for run in runs], 1) for name in runs[0].tensors}
    return [Quantized((replace(runs[0], **tensors),), None)]
