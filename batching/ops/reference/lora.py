"""LoRA's low-rank matmuls, for tokens that have different adapters, or none."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.types.model import SLOT_RANKS


class Factors(NamedTuple):
    """One linear layer's part of every slot. An adapter of a higher rank takes several slots."""

    down: Tensor  # [slots, projections, SLOT_RANKS, inputs], with inputs in the layer's order
    up: Tensor  # [slots, SLOT_RANKS, outputs], scaled, with the projections' outputs side by side


class Choice(NamedTuple):
    """A token takes each listed slot that has its owner."""

    token_owners: Tensor  # [tokens]: 0 without an adapter
    slots: Tensor  # [listed]
    slot_owners: Tensor  # [listed]: -1 is padding


def adapt(x: Tensor, out: Tensor, factors: Factors, choice: Choice, *widths: int) -> None:
    """Add each token's low-rank matmuls to `out`, whose projections have these widths."""
    down, up = (each.index_select(0, choice.slots) for each in factors)
    hidden = F.linear(x, down.flatten(0, 2)).unflatten(1, down.shape[:3])
    hidden = hidden.where((choice.token_owners[:, None] == choice.slot_owners)[:, :, None, None], 0)
    for own, part, rows in zip(hidden.unbind(2), out.split(widths, 1), up.flatten(0, 1).split(widths, 1), strict=True):
        part.addmm_(own.flatten(1), rows)


def size_unit(*sizes: int) -> int:
    """The kernels count sizes in this unit. It tells their compiler of the alignment, with no variant for each size."""
    return 1 if any(size % 8 for size in sizes) else 8


def example(dtype: torch.dtype, inputs: int, *widths: int) -> tuple[Tensor, Tensor, Factors, Choice]:
    """Arguments for `adapt`: three tokens, of which one has an adapter."""
    down, up = torch.randn(2, len(widths), SLOT_RANKS, inputs) / inputs**0.5, torch.randn(2, SLOT_RANKS, sum(widths))
    choice = Choice(*(torch.tensor(each, dtype=torch.int32) for each in ([0, 2, 0], [1], [2])))
    x, out = (torch.randn(3, width, dtype=dtype) for width in (inputs, sum(widths)))
    return x, out, Factors(down.to(dtype), up.to(dtype)), choice
