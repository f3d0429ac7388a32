"""The set of kernels that a model runs on, apart from its matrix products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from batching.ops import activation, attention, norm, rope, sampling
from batching.ops.batch import Batch, LayerCache


@dataclass(frozen=True, slots=True)
class Kernels:
    add_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]
    rope_store: Callable[[Tensor, Tensor, rope.HeadNorm | None, LayerCache, Batch], Tensor]
    attend: Callable[[Tensor, LayerCache, Batch, int], Tensor]
    activate: Callable[[Tensor, Tensor | None], Tensor]
    sample: Callable[[Tensor, Tensor, sampling.SamplerState, Tensor], None]


TWINS = Kernels(norm.add_norm, rope.rope_store, attention.attend, activation.activate, sampling.sample)


def triton_kernels(processors: int) -> Kernels:
    # Imported late: torch's CPU build comes without Triton.
    from batching.ops import activation_triton, attention_triton, norm_triton, rope_triton, sampling_triton

    attend = partial(attention_triton.attend, processors=processors)
    return Kernels(
        norm_triton.add_norm, rope_triton.rope_store, attend, activation_triton.activate, sampling_triton.sample
    )
