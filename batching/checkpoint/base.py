"""What the decoder asks of a model's weight files, whatever their format.

Names and conventions are those of transformers' text-only model in memory, such as `model.layers.0.mlp.gate`. A
checkpoint undoes whatever its format renames, reorders or folds in.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from batching.ops.quantized import Matrix


class Checkpoint(Protocol):
    """A Checkpoint gives a model's tensors by name.

    Opening one reads no weight, and raises for a format that cannot load. Its methods read the files. The functions
    that they return decode what was read, on the device thread.
    """

    @property
    def formats(self) -> frozenset[str]:
        """The quantized formats in it."""

    def __contains__(self, name: str) -> bool:
        """A matrix answers to `<name>.weight` in every format."""

    def read(self, name: str, *shape: int) -> Tensor:
        """A small tensor, on the host. A quantized one is dequantized."""

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        """A 16-bit matrix stays on the host. A quantized one may have up to 31 outputs of padding."""

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        """One projection of all experts, such as `model.layers.0.mlp.experts.gate_proj`, in as few pieces as can be.

        A piece holds whole experts, with their outputs side by side. Their biases are `<name>.bias`, [count, outputs].
        """
