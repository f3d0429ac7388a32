"""LoRA's low-rank matmuls, for a batch whose tokens have different adapters, or none."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.types.model import SLOT_RANKS


class LoRAWeights(NamedTuple):
    """These are one linear layer's LoRA weights in every slot. An adapter of a higher rank takes several slots."""

    down: Tensor  # LoRA's A: [slots, projections, SLOT_RANKS, inputs], with inputs in the layer's order
    up: Tensor  # LoRA's B: [slots, SLOT_RANKS, outputs], scaled, with the projections' outputs side by side


class LoRAMapping(NamedTuple):
    """This maps a step's tokens to LoRA slots. An owner is an adapter's number: a token uses each slot of its owner."""

    token_owners: Tensor  # [tokens]: 0 without an adapter
    slots: Tensor  # [listed]
    slot_owners: Tensor  # [listed]: -1 is padding


def adapt(x: Tensor, out: Tensor, lora: LoRAWeights, mapping: LoRAMapping, *widths: int) -> None:
    """Adds each token's low-rank matmuls to `out`, whose projections have these widths."""
    down = lora.down.index_select(0, mapping.slots)
    up = lora.up.index_select(0, mapping.slots).flatten(0, 1)
    hidden = F.linear(x, down.flatten(0, 2)).unflatten(1, down.shape[:3])  # [tokens, listed, projections, ranks]
    uses_slot = mapping.token_owners[:, None] == mapping.slot_owners
    hidden = hidden.where(uses_slot[:, :, None, None], 0)
    projections = zip(hidden.unbind(2), up.split(widths, 1), out.split(widths, 1), strict=True)
    for own_hidden, own_up, own_out in projections:
        own_out.addmm_(own_hidden.flatten(1), own_up)


def size_unit(*sizes: int) -> int:
    """The kernels count sizes in this unit. It tells their compiler of the alignment, with no variant for each size."""
    return 1 if any(size % 8 for size in sizes) else 8


def example_arguments(dtype: torch.dtype, inputs: int, *widths: int) -> tuple[Tensor, Tensor, LoRAWeights, LoRAMapping]:
    """The first arguments of `adapt`: three tokens, of which one has an adapter."""
    outputs = sum(widths)
    down = torch.randn(2, len(widths), SLOT_RANKS, inputs) / inputs**0.5
    up = torch.randn(2, SLOT_RANKS, outputs)
    mapping = LoRAMapping(
        token_owners=torch.tensor([0, 2, 0], dtype=torch.int32),
        slots=torch.tensor([1], dtype=torch.int32),
        slot_owners=torch.tensor([2], dtype=torch.int32),
    )
    x = torch.randn(3, inputs, dtype=dtype)
    out = torch.randn(3, outputs, dtype=dtype)
    return x, out, LoRAWeights(down.to(dtype), up.to(dtype)), mapping
