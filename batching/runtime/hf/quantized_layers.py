"""Modules that stand in a network of transformers for its linear layers and experts, and run on our matmuls."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from batching.layers.linear import Linear
from batching.ops.matmul.base import ExpertMatmul
from batching.ops.reference.moe import Routes

log = logging.getLogger(__name__)


class QuantizedLinear(nn.Module):
    """A QuantizedLinear replaces an `nn.Linear`, or GPT-2's Conv1D, which holds its weight transposed."""

    def __init__(self, name: str, linear: Linear, original: Any, device: torch.device) -> None:
        super().__init__()
        self._linear = linear
        self._dtype = original.weight.dtype
        is_transposed = not isinstance(original, nn.Linear)
        dequantize = cache(partial(_dequantize, name, linear, self._dtype, device, is_transposed))
        self.weight = _LazyWeight(original.weight.shape, self._dtype, device, dequantize)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype).contiguous()
        return self._linear(self._linear.arrange(rows)).view(*x.shape[:-1], -1).to(x.dtype)


class QuantizedExperts(nn.Module):
    """A QuantizedExperts replaces a module with transformers' interface for experts, and keeps its activation."""

    def __init__(self, up: ExpertMatmul, down: ExpertMatmul, original: Any) -> None:
        super().__init__()
        self._up = up
        self._down = down
        self._dtype = original.down_proj.dtype
        self._activate = original._apply_gate if original.has_gate else original.act_fn
        self.num_experts = len(original.down_proj)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routes = Routes(top_k_index.int().contiguous(), top_k_weights.float())
        activated = self._activate(self._up(hidden_states.to(self._dtype).contiguous(), routes))
        outputs = self._down(activated.contiguous(), routes).view(*top_k_index.shape, -1)
        return (outputs * routes.weights[:, :, None]).sum(dim=1).to(hidden_states.dtype)


class _LazyWeight(Tensor):
    """A _LazyWeight tells its shape, dtype and device for free, and is dequantized only if a network computes with it.

    Many ask a layer's weight for its dtype. A few, such as Mamba, multiply by it themselves.
    """

    materialize: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device, materialize: Callable[[], Tensor]
    ) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.materialize = materialize
        return weight

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.materialize(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _dequantize(name: str, linear: Linear, dtype: torch.dtype, device: torch.device, is_transposed: bool) -> Tensor:
    log.warning("SLOW PATH: %s is dequantized in memory, as the network multiplies by it in code of its own.", name)
    weight = linear.dequantize(dtype, device)
    return weight if is_transposed else weight.T.contiguous()
