"""The set of kernels that a model runs on, apart from its matrix products. Each twin says what its kernel does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batching.families.blocks import Activation
from batching.ops import activation, adapters, attention, delta, experts, lookup, norm, rope, sampling
from batching.ops.batch import Batch, LayerCache

# The twins that read tensors on the host, which a graph cannot do.
_READ_ON_HOST = "attend", "convolve", "delta_rule", "look_up", "sample"


@dataclass(frozen=True, slots=True)
class Kernels:
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float, Tensor | None], Tensor]
    rope_store: Callable[[rope.Projected, Tensor, rope.HeadNorms, LayerCache, Batch], Tensor]
    attend: Callable[[Tensor, LayerCache, Batch, float, Tensor | None], Tensor]
    activate: Callable[[Tensor, Tensor, Activation, Tensor | None], Tensor]
    convolve: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    delta_rule: Callable[[Tensor, Tensor, delta.Decay, Tensor, Tensor, bool], Tensor]
    route: Callable[..., experts.Routes]
    combine: Callable[[Tensor, experts.Routes, Tensor | None, Tensor | None], Tensor]
    look_up: Callable[[lookup.HostTable, Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, sampling.SamplerState, Tensor], None]
    adapt: Callable[..., None]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]
    rope_table: Callable[[Tensor, Tensor, float], Tensor]
    dequantize_rows: Callable[[Tensor, lookup.RowLayout, float, torch.dtype], Tensor]

    @property
    def capturable(self) -> bool:
        return all(getattr(self, name) is not getattr(TWINS, name) for name in _READ_ON_HOST)


TWINS = Kernels(
    norm.add_norm,
    rope.rope_store,
    attention.attend,
    activation.activate,
    delta.convolve,
    delta.delta_rule,
    experts.route,
    experts.combine,
    lookup.look_up,
    sampling.sample,
    adapters.adapt,
    norm.gated_norm,
    rope.rope_table,
    lookup.dequantize_rows,
)


def triton_kernels(processors: int) -> Kernels:
    # Imported late: torch's CPU build comes without Triton.
    from batching.ops import (
        activation_triton,
        adapters_triton,
        attention_triton,
        delta_triton,
        experts_triton,
        lookup_triton,
        norm_triton,
        rope_triton,
        sampling_triton,
    )

    return Kernels(
        norm_triton.add_norm,
        rope_triton.rope_store,
        attention_triton.PagedAttention(processors),
        activation_triton.activate,
        delta_triton.convolve,
        delta_triton.delta_rule,
        experts_triton.route,
        experts_triton.combine,
        lookup_triton.look_up,
        sampling_triton.sample,
        adapters_triton.adapt,
        norm_triton.gated_norm,
        rope_triton.rope_table,
        lookup_triton.dequantize_rows,
    )
