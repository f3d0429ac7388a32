"""What a family of matrix products provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from batching.ops.experts import Routes
from batching.ops.quantized import Quantized

# [tokens, inputs], with inputs in the weights' stored order, to a contiguous [tokens, outputs].
Product = Callable[[Tensor], Tensor]
# [tokens, inputs] or [slots, inputs], with inputs in their natural order, to [slots, outputs].
ExpertProduct = Callable[[Tensor, Routes], Tensor]


@dataclass(frozen=True, slots=True)
class Target:
    """Where products will run."""

    device: torch.device
    dtype: torch.dtype
    processors: int
    capability: tuple[int, int]
    keep: Callable[[Tensor], Tensor]  # copies a tensor into the model's weight buffers


class Products(Protocol):
    """Made once for a model, from a Target."""

    def objection(self, parts: Sequence[Quantized]) -> str | None:
        """Why these kernels cannot run these matrices, if so."""

    def build(self, parts: Sequence[Quantized]) -> Product:
        """One product for matrices that share their input and its order; their outputs lie side by side."""


def side_by_side(products: Sequence[Product]) -> Product:
    if len(products) == 1:
        return products[0]
    return lambda x: torch.cat([product(x) for product in products], dim=1)
