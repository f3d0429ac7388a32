"""The set of kernels that a model runs on, apart from its matmuls. Each reference says what its kernel does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batching.layers.specs import Activation
from batching.ops.batch import Batch, LayerCache
from batching.ops.reference import activation, attention, embedding, gated_delta_net, lora, moe, norm, rope, sampling

# The references that read tensors on the host, which a graph cannot do.
_READ_ON_HOST = "attend", "convolve", "delta_rule", "look_up", "sample"


@dataclass(frozen=True, slots=True)
class Kernels:
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float, Tensor | None], Tensor]
    rope_store: Callable[[rope.Projected, Tensor, rope.HeadNorms, LayerCache, Batch], Tensor]
    attend: Callable[[Tensor, LayerCache, Batch, float, Tensor | None], Tensor]
    activate: Callable[[Tensor, Tensor, Activation, Tensor | None], Tensor]
    convolve: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    delta_rule: Callable[[Tensor, Tensor, gated_delta_net.Decay, Tensor, Tensor, bool], Tensor]
    route: Callable[..., moe.Routes]
    combine: Callable[[Tensor, moe.Routes, Tensor | None, Tensor | None], Tensor]
    look_up: Callable[[embedding.HostTable, Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, sampling.SamplerState, Tensor], None]
    adapt: Callable[..., None]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]
    rope_table: Callable[[Tensor, Tensor, float], Tensor]
    dequantize_rows: Callable[[Tensor, embedding.RowLayout, float, torch.dtype], Tensor]

    @property
    def capturable(self) -> bool:
        return all(getattr(self, name) is not getattr(REFERENCE_KERNELS, name) for name in _READ_ON_HOST)


REFERENCE_KERNELS = Kernels(
    norm.add_norm,
    rope.rope_store,
    attention.attend,
    activation.activate,
    gated_delta_net.convolve,
    gated_delta_net.delta_rule,
    moe.route,
    moe.combine,
    embedding.look_up,
    sampling.sample,
    lora.adapt,
    norm.gated_norm,
    rope.rope_table,
    embedding.dequantize_rows,
)


def triton_kernels(processors: int) -> Kernels:
    # Imported late: torch's CPU build comes without Triton.
    from batching.ops.triton import activation, attention, embedding, gated_delta_net, lora, moe, norm, rope, sampling

    return Kernels(
        norm.add_norm,
        rope.rope_store,
        attention.PagedAttention(processors),
        activation.activate,
        gated_delta_net.convolve,
        gated_delta_net.delta_rule,
        moe.route,
        moe.combine,
        embedding.look_up,
        sampling.sample,
        lora.adapt,
        norm.gated_norm,
        rope.rope_table,
        embedding.dequantize_rows,
    )
