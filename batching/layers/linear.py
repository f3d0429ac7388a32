"""A linear layer, whatever its format and kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batching.ops.matmul.base import Matmul

# Given a layer's names, its input and its output, adds what the step's LoRA adapters contribute to that output.
ApplyLoRA = Callable[[tuple[str, ...], Tensor, Tensor], None]


@dataclass(frozen=True, slots=True)
class Linear:
    """A Linear is a matmul with an optional bias.

    An act-order or EXL2 matrix has its rows permuted, and so takes its input with the columns in `order`. The kernel
    that produces the input can arrange that for free.
    """

    matmul: Matmul
    inputs: int
    order: Tensor | None = None
    bias: Tensor | None = None
    names: tuple[str, ...] = ()  # of its projections, whose outputs lie side by side

    def __call__(self, ordered: Tensor, adapt: ApplyLoRA | None = None) -> Tensor:
        out = self.matmul(ordered)
        if adapt:
            adapt(self.names, ordered, out)
        return out if self.bias is None else out.add_(self.bias)

    def arrange(self, x: Tensor) -> Tensor:
        """Puts an input's columns in `order`, where no kernel has."""
        return x if self.order is None else x.index_select(1, self.order)

    def dequantize(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """[inputs, outputs], as its own kernel sees it."""
        return self.matmul(self.arrange(torch.eye(self.inputs, dtype=dtype, device=device)))
