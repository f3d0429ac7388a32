"""Gradients through the matmuls that serve a model, whatever their format.

A matmul only multiplies from one side. Multiplying the identity by it dequantizes its weights, a few rows at a time.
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

MAX_TIME_SLICE_S = 0.1


class _FrozenLinear(torch.autograd.Function):
    """A _FrozenLinear is a linear map with fixed weights, so its backward pass needs nothing of its input."""

    @staticmethod
    def forward(context: Any, x: Tensor, matmul: Matmul, transposed_matmul: Matmul) -> Tensor:
        context.transposed_matmul = transposed_matmul
        return matmul(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed_matmul(gradient), None, None


_frozen_linear: Callable[[Tensor, Matmul, Matmul], Tensor] = _FrozenLinear.apply


class FrozenLayers:
    """FrozenLayers are a served model's layers, made differentiable. Serving goes on between their matmuls."""

    def __init__(self, device: Device, served_dtype: torch.dtype, limits: TrainingLimits) -> None:
        self.limits = limits
        self.dequantized: dict[Hashable, list[Tensor]] = {}
        self._device = device
        self._served_dtype = served_dtype
        self._time_slice_end = 0.0
        self._last_event = None

    def linear(self, linear: Linear, x: Tensor) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            self.yield_to_serving()
            served_x = x.to(self._served_dtype).contiguous()
            return linear(linear.arrange(served_x)).to(x.dtype)

        def without_bias(x: Tensor) -> Tensor:
            return linear.matmul(linear.arrange(x))

        backward = partial(self._transposed_matmul, id(linear), without_bias, linear.inputs)
        return _frozen_linear(x.flatten(0, -2), forward, backward).view(*x.shape[:-1], -1)

    def split_fused_linear(self, linear: Linear, widths: Mapping[str, int]) -> dict[str, Matmul]:
        """transformers calls fused projections one by one. The first call multiplies for them all."""
        pending: dict[str, tuple[Tensor, Tensor]] = {}  # each projection's input and output, until it is called

        def project(name: str, x: Tensor) -> Tensor:
            if name not in pending or pending[name][0] is not x:
                outputs = self.linear(linear, x).split(list(widths.values()), dim=-1)
                for projection, output in zip(widths, outputs, strict=True):
                    pending[projection] = x, output.contiguous()
            _, output = pending.pop(name)
            return output

        return {name: partial(project, name) for name in widths}

    def moe_experts(
        self,
        spec: MoESpec,
        gate_up: ExpertMatmul,
        down: ExpertMatmul,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
    ) -> Tensor:
        expert_ids = topk_ids.flatten()
        repeated_x = x.repeat_interleave(spec.top_k, dim=0)
        gate, up = self._expert_linear(gate_up, repeated_x, expert_ids).chunk(2, dim=1)
        outputs = self._expert_linear(down, activate(gate, up, spec.activation, None), expert_ids)
        weighted = outputs.view(*topk_ids.shape, -1) * topk_weights[:, :, None]
        return weighted.sum(dim=1).to(x.dtype)

    def yield_to_serving(self) -> None:
        """Training and serving get time slices of the same length. A GPU is given little more than one matmul ahead."""
        previous_event = self._last_event
        self._last_event = self._device.record_event()
        if previous_event is not None:
            self._device.wait_between(previous_event, previous_event)
        yielded_at = time.monotonic()
        if yielded_at >= self._time_slice_end:
            self.limits.give_way()
            resumed_at = time.monotonic()
            self._time_slice_end = resumed_at + min(resumed_at - yielded_at, MAX_TIME_SLICE_S)

    def _expert_linear(self, matmul: ExpertMatmul, x: Tensor, expert_ids: Tensor) -> Tensor:
        """Multiplies each row by its own expert's matrix."""
        inputs = x.shape[1]

        def multiply(x: Tensor, expert_ids: Tensor) -> Tensor:
            self.yield_to_serving()
            expert_ids = expert_ids.int()[:, None].contiguous()
            routes = Routes(expert_ids, torch.ones_like(expert_ids).float())
            return matmul(x.to(self._served_dtype).contiguous(), routes)

        def forward(x: Tensor) -> Tensor:
            return multiply(x, expert_ids).to(x.dtype)

        def without_bias(expert: int, x: Tensor) -> Tensor:
            with_zero_row = torch.cat([x, torch.zeros_like(x[:1])])  # whose output is the bias
            out = multiply(with_zero_row, expert_ids.new_full((len(with_zero_row),), expert))
            return out[:-1] - out[-1]

        def backward(gradient: Tensor) -> Tensor:
            out = gradient.new_empty(len(gradient), inputs)
            for expert in expert_ids.unique().tolist():
                rows = (expert_ids == expert).nonzero()[:, 0]
                key = id(matmul), expert
                out[rows] = self._transposed_matmul(key, partial(without_bias, expert), inputs, gradient[rows])
            return out

        return _frozen_linear(x, forward, backward)

    def _transposed_matmul(
        self, key: Hashable, matmul: Callable[[Tensor], Tensor], inputs: int, gradient: Tensor
    ) -> Tensor:
        def dequantize() -> Iterator[Tensor]:
            rows = max(1, WEIGHTS_AT_ONCE // max(inputs, gradient.shape[1]))
            for first in range(0, inputs, rows):
                self.yield_to_serving()
                identity = gradient.new_zeros(min(rows, inputs - first), inputs, dtype=self._served_dtype)
                identity.diagonal(first).fill_(1)
                yield matmul(identity).to(gradient.dtype)

        self.yield_to_serving()
        if self.limits.keeps_dequantized and key not in self.dequantized:
            self.dequantized[key] = list(dequantize())
        pieces = self.dequantized.get(key) or dequantize()
        return torch.cat([gradient @ weights.T for weights in pieces], dim=1)
