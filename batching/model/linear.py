"""A linear layer, whatever its format and kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batching.ops.products.base import Product


@dataclass(frozen=True, slots=True)
class Linear:
    """Takes its input with the columns in `order`, which the kernel that produces the input can arrange for free."""

    product: Product
    inputs: int
    order: Tensor | None = None
    bias: Tensor | None = None

    def __call__(self, ordered: Tensor) -> Tensor:
        out = self.product(ordered)
        return out if self.bias is None else out.add_(self.bias)

    def arrange(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order)

    def dequantize(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """[inputs, outputs], as its own kernel sees it."""
        return self.product(self.arrange(torch.eye(self.inputs, dtype=dtype, device=device)))
