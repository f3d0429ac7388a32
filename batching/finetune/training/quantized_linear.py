"""Gradients through the matmuls that serve a model, whatever their format.

A matmul only multiplies from one side. Multiplying the identity by it shows its weights, a few rows at a time.
"""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.layers.linear import Linear
from batching.layers.specs import MoESpec
from batching.ops.matmul.base import ExpertMatmul, Matmul
from batching.ops.reference.activation import activate
from batching.ops.reference.moe import Routes
from batching.runtime.device import Device
from batching.types.training import WEIGHTS_AT_ONCE, TrainingLimits

_LONGEST_TURN_S = 0.1


class _Linearly(torch.autograd.Function):
    """A frozen layer, which needs nothing of its input for the way back."""

    @staticmethod
    def forward(context: Any, x: Tensor, there: Matmul, back: Matmul) -> Tensor:
        context.back = back
        return there(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient), None, None


_linearly: Callable[[Tensor, Matmul, Matmul], Tensor] = _Linearly.apply


class Packed:
    """Makes served layers differentiable, and lets serving go on between any two of their matmuls."""

    def __init__(self, device: Device, served_dtype: torch.dtype, room: TrainingLimits) -> None:
        self._device, self._dtype, self._room = device, served_dtype, room
        self.dequantized: dict[Hashable, list[Tensor]] = {}
        self._turn_ends, self._mark = 0.0, None

    def linear(self, linear: Linear, x: Tensor) -> Tensor:
        def there(x: Tensor) -> Tensor:
            self._share()
            return linear(linear.arrange(x.to(self._dtype).contiguous())).to(x.dtype)

        back = partial(self._back, id(linear), lambda x: linear.matmul(linear.arrange(x)), linear.inputs)
        return _linearly(x.flatten(0, -2), there, back).view(*x.shape[:-1], -1)

    def projections(self, linear: Linear, widths: Mapping[str, int]) -> dict[str, Matmul]:
        """transformers calls fused projections one by one. The first call multiplies for them all."""
        ready: dict[str, tuple[Tensor, Tensor]] = {}

        def project(name: str, x: Tensor) -> Tensor:
            if name not in ready or ready[name][0] is not x:
                parts = self.linear(linear, x).split(list(widths.values()), dim=-1)
                ready.update({each: (x, part.contiguous()) for each, part in zip(widths, parts, strict=True)})
            return ready.pop(name)[1]

        return {name: partial(project, name) for name in widths}

    def experts(
        self, spec: MoESpec, gate_up: ExpertMatmul, down: ExpertMatmul, x: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        slots = x.repeat_interleave(spec.top_k, dim=0)
        gate, up = self._routed(gate_up, slots, chosen.flatten()).chunk(2, dim=1)
        slots = self._routed(down, activate(gate, up, spec.activation, None), chosen.flatten())
        return (slots.view(*chosen.shape, -1) * weights[:, :, None]).sum(dim=1).to(x.dtype)

    def _routed(self, matmul: ExpertMatmul, slots: Tensor, chosen: Tensor) -> Tensor:
        inputs = slots.shape[1]

        def multiply(x: Tensor, experts: Tensor) -> Tensor:
            self._share()
            experts = experts.int()[:, None].contiguous()
            return matmul(x.to(self._dtype).contiguous(), Routes(experts, torch.ones_like(experts).float()))

        def unbiased(expert: int, x: Tensor) -> Tensor:
            out = multiply(torch.cat([x, torch.zeros_like(x[:1])]), chosen.new_full((len(x) + 1,), expert))
            return out[:-1] - out[-1]

        def back(gradient: Tensor) -> Tensor:
            out = gradient.new_empty(len(gradient), inputs)
            for expert in chosen.unique().tolist():
                rows = (chosen == expert).nonzero()[:, 0]
                out[rows] = self._back((id(matmul), expert), partial(unbiased, expert), inputs, gradient[rows])
            return out

        return _linearly(slots, lambda x: multiply(x, chosen).to(x.dtype), back)

    def _back(self, key: Hashable, matmul: Callable[[Tensor], Tensor], inputs: int, gradient: Tensor) -> Tensor:
        def dequantize() -> Iterator[Tensor]:
            rows = max(1, WEIGHTS_AT_ONCE // max(inputs, gradient.shape[1]))
            for first in range(0, inputs, rows):
                self._share()
                identity = gradient.new_zeros(min(rows, inputs - first), inputs, dtype=self._dtype)
                identity.diagonal(first).fill_(1)
                yield matmul(identity).to(gradient.dtype)

        self._share()
        if self._room.keeps_dequantized and key not in self.dequantized:
            self.dequantized[key] = list(dequantize())
        return torch.cat([gradient @ weights.T for weights in self.dequantized.get(key) or dequantize()], dim=1)

    def _share(self) -> None:
        """Training and serving get turns of the same length. A GPU is given little more than one matmul ahead."""
        earlier, self._mark = self._mark, self._device.mark()
        if earlier is not None:
            self._device.wait_between(earlier, earlier)
        if (began := time.monotonic()) >= self._turn_ends:
            self._room.give_way()
            self._turn_ends = (now := time.monotonic()) + min(now - began, _LONGEST_TURN_S)
