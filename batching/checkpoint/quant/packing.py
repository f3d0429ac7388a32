"""Repacks the layouts of files, which mostly hold one row for each output, into the columns of a `Run`."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.checkpoint.quant.groups import power_of_two_group_size
from batching.errors import ModelError
from batching.ops.quantized import Matrix, QuantizedMatrix, Run, concatenate, unpack

SLICE_WEIGHTS = 1 << 22  # that are decoded at once


def as_columns(rows: Tensor) -> Tensor:
    """[outputs, ...] to [the rest, outputs]."""
    return rows.flatten(1).T


def flatten_experts(stack: Tensor) -> Tensor:
    """[experts, rows, outputs] to [rows, experts * outputs]. One matrix stays as it is."""
    return stack.movedim(-2, 0).flatten(1)


def group_size(inputs: int, groups: int) -> int:
    """A power of two, or all the inputs."""
    size = inputs if groups == 1 else power_of_two_group_size(inputs, groups)
    if math.ceil(inputs / size) != groups:
        raise ModelError(f"{groups} scales make no equal groups of {inputs} inputs.")
    return size


def sort_by_group(run: Run, groups: Tensor | None) -> QuantizedMatrix:
    """`groups` is a g_idx: each input's group. Under act-order, the rows are sorted so that a group's are adjacent."""
    if groups is None:
        return QuantizedMatrix((run,), None)
    sorted_groups = torch.arange(run.rows, device=groups.device) // run.group_size
    if torch.equal(groups.long(), sorted_groups):
        return QuantizedMatrix((run,), None)
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order].long(), sorted_groups):
        raise ModelError("Its g_idx makes groups of unequal size.")

    def sort(chosen: slice) -> Run:
        part = run.columns(chosen)
        fields = unpack(part.words, run.bits)[order]
        return replace(part, words=pack_words(fields.T, run.bits))

    return QuantizedMatrix((decode_in_slices(run.words.shape[1], run.rows, sort),), order.int())


def bit_fields(data: Tensor, bits: int) -> Tensor:
    """[...] of uint8 to [8 / bits, ...], lowest bits first. Shifting bytes is slow on a CPU, so eight go at a time."""
    flat = data.flatten()
    eights = F.pad(flat, (0, -len(flat) % 8)).view(torch.int64)
    shifted = eights >> torch.arange(0, 8, bits, device=data.device)[:, None]
    fields = shifted.view(torch.uint8).bitwise_and_((1 << bits) - 1)
    return fields[:, : len(flat)].view(-1, *data.shape)


def pack_words(fields: Tensor, bits: int) -> Tensor:
    """[outputs, ...] of uint8 fields to a run's words. It does what `pack` does, eight fields at a time."""
    stream = fields.flatten(1).contiguous()
    if bits < 8:
        eights = stream.view(torch.int64)
        # Each round closes the gap between neighbouring lanes, of one byte, then two, then four.
        for lane, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
            eights = (eights & ~low).bitwise_right_shift_(lane * (8 - bits)).bitwise_or_(eights & low)
        stream = eights.view(torch.uint8).unflatten(1, (-1, 8))[..., :bits].flatten(1).contiguous()
    return stream.view(torch.int32).T


def powers_of_two(exponents: Tensor) -> Tensor:
    """MXFP4's scales, which are the exponent field of a float."""
    return (exponents.view(torch.uint8).short() << 7).view(torch.bfloat16)


def output_slices(outputs: int, inputs: int) -> list[slice]:
    """Of outputs, small enough that temporary tensors do not matter."""
    step = max(8, SLICE_WEIGHTS // inputs // 8 * 8)
    return [slice(start, start + step) for start in range(0, outputs, step)]


def decode_in_slices(outputs: int, inputs: int, decode: Callable[[slice], Run]) -> Run:
    """One run from a function that decodes some of its outputs."""
    whole = None
    for chosen in output_slices(outputs, inputs):
        part = decode(chosen)
        if whole is None:
            whole = part.map(lambda tensor: tensor.new_empty(len(tensor), outputs))
        for name, tensor in whole.tensors.items():
            tensor[:, chosen] = part.tensors[name]
    assert whole is not None
    return whole


def join_experts(pieces: list[Matrix], outputs: int) -> list[Matrix]:
    """Strips the padding from pieces of experts with `outputs` each, and makes them one piece if they are alike."""
    pieces = [_without_padding(piece, outputs) for piece in pieces]
    if len(pieces) < 2:
        return pieces
    joinable = [piece for piece in pieces if isinstance(piece, QuantizedMatrix) and _is_joinable(piece)]
    if len(joinable) < len(pieces) or len({piece.layout for piece in joinable}) > 1:
        return pieces
    return [concatenate(joinable)]


def _is_joinable(piece: QuantizedMatrix) -> bool:
    """Each EXL3 expert has scales of its own for the inputs."""
    if piece.order is not None or piece.trellis:
        return False
    return piece.blocks is not None or len(piece.runs) == 1


def _without_padding(piece: Matrix, outputs: int) -> Matrix:
    if isinstance(piece, QuantizedMatrix) and piece.outputs % outputs:
        return piece.columns(slice(outputs))
    return piece
