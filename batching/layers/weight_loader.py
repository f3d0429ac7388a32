"""Brings a checkpoint's tensors to the device: read on the calling thread, and placed on the device thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.layers.linear import Linear
from batching.layers.specs import DecoderConfig
from batching.ops.matmul.base import ExpertMatmul, Matmul, Target, side_by_side
from batching.ops.matmul.choice import MatmulChooser
from batching.ops.quantized import Matrix, Quantized
from batching.types.backend import LoadContext


@dataclass(frozen=True, slots=True)
class WeightLoader:
    checkpoint: Checkpoint
    config: DecoderConfig
    target: Target
    matmuls: MatmulChooser
    context: LoadContext
    linears: dict[tuple[str, ...], Linear] = field(default_factory=dict)  # those loaded so far, by their names

    def keep(self, tensor: Tensor) -> Tensor:
        """In float32, as all that is not a matrix."""
        return self.context.on_device(partial(self.target.keep, tensor.float()))

    def norm(self, name: str, width: int | None = None) -> Tensor:
        stored = self.checkpoint.read(f"{name}.weight", width or self.config.hidden)
        return self.keep(stored.float() + self.config.norm_offset)

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """One layer for projections that read the same input, given by name."""
        stored = [self.checkpoint.matrix(name, inputs, count) for name, count in outputs.items()]
        linear = self.placed(stored, inputs, list(outputs.values()), self._read_bias(outputs))
        return self.linears.setdefault(names := tuple(outputs), replace(linear, names=names))

    def small_linear(self, outputs: dict[str, int], order: Tensor | None = None) -> Linear:
        """The same for a few outputs of the residual's width, which stay unquantized and take any `order`."""
        hidden = self.config.hidden
        parts = [self.checkpoint.read(f"{name}.weight", count, hidden).float() for name, count in outputs.items()]

        def arranged(device: torch.device) -> Matrix:
            return torch.cat(parts) if order is None else torch.cat(parts)[:, order.cpu()]

        linear = self.placed([arranged], hidden, [sum(outputs.values())], self._read_bias(outputs))
        return self.linears.setdefault(names := tuple(outputs), replace(linear, names=names, order=order))

    def experts(self, names: Sequence[str], count: int, inputs: int, outputs: int) -> ExpertMatmul:
        checkpoint, device = self.checkpoint, self.target.device
        stored, bias = [checkpoint.experts(name, count, inputs, outputs) for name in names], None
        if f"{names[0]}.bias" in checkpoint:
            bias = torch.cat([checkpoint.read(f"{name}.bias", count, outputs) for name in names], dim=1)
        return self.context.on_device(
            lambda: self.matmuls.build_experts([each(device) for each in stored], count, bias)
        )

    def placed(
        self, stored: Sequence[Callable[[torch.device], Matrix]], inputs: int, outputs: list[int], bias: Tensor | None
    ) -> Linear:
        def place() -> Linear:
            kept_bias = None if bias is None else self.target.keep(bias.to(self.target.dtype))
            matrices = [decode(self.target.device) for decode in stored]
            if fused := self._fuse(matrices, outputs, inputs):
                return Linear(fused.matmul, inputs, fused.order, kept_bias)
            apart = [self._fuse([matrix], [count], inputs) for matrix, count in zip(matrices, outputs, strict=True)]
            return Linear(side_by_side([_arranging(linear) for linear in apart if linear]), inputs, None, kept_bias)

        return self.context.on_device(place)

    def _read_bias(self, outputs: dict[str, int]) -> Tensor | None:
        read, found = self.checkpoint.read, self.checkpoint.__contains__
        bias = torch.cat(
            [
                read(f"{name}.bias")[:n].float() if found(f"{name}.bias") else torch.zeros(n)
                for name, n in outputs.items()
            ]
        )
        return bias if bias.any() else None  # old GPTQ files give every layer a bias of zeros

    def _fuse(self, matrices: list[Matrix], outputs: list[int], inputs: int) -> Linear | None:
        """None unless all are dense, or all are quantized with their rows in one order. One matrix always fuses."""
        dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        parts = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
        if not parts:
            return Linear(self.matmuls.build_dense(dense), inputs)
        order = parts[0].order
        padded = [part.outputs for part in parts] != outputs
        if dense or (len(parts) > 1 and padded) or not all(_same_order(part.order, order) for part in parts):
            return None
        whole = self.matmuls.build(parts)
        matmul = (lambda x: whole(x)[:, : outputs[0]].contiguous()) if padded else whole
        return Linear(matmul, inputs, None if order is None else self.target.keep(order))


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _arranging(linear: Linear) -> Matmul:
    return lambda x: linear(linear.arrange(x))
