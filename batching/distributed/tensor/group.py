"""The collectives of tensor parallelism, over torch.distributed."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from batching.ops.kernels import Kernels
from batching.ops.reference.sampling import SamplerState

# For a rank that lives but does not answer. The main process sees at once when one dies.
_TIMEOUTS = {"nccl": timedelta(minutes=2), "gloo": timedelta(minutes=10)}


def _all_reduce(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def _all_gather(out: Tensor, x: Tensor) -> Tensor:
    dist.all_gather(list(out), x)
    return out


# As operators that change their first argument, which is how a CPU's recording knows to repeat them.
_LIBRARY = torch.library.Library("batching", "FRAGMENT")
_LIBRARY.impl(_LIBRARY.define("all_reduce(Tensor(a!) x) -> Tensor(a!)"), _all_reduce, "CompositeExplicitAutograd")
_LIBRARY.impl(
    _LIBRARY.define("all_gather(Tensor(a!) out, Tensor x) -> Tensor(a!)"), _all_gather, "CompositeExplicitAutograd"
)


class TensorParallelGroup:
    """A TensorParallelGroup is one rank's view of the ranks that share a model.

    Until it joins, a rank computes alone. So each can verify its kernels, and start its load over, at its own pace.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank = rank
        self.ranks = ranks
        self._joined = False

    def join(self, device: torch.device, rendezvous_file: str) -> None:
        gpu = device if device.type == "cuda" else None
        backend = "gloo" if gpu is None else "nccl"
        if not dist.is_initialized():
            store = dist.FileStore(rendezvous_file, self.ranks)  # type: ignore[attr-defined]
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.ranks, timeout=_TIMEOUTS[backend], device_id=gpu
            )
        self._joined = True
        # NCCL takes its buffers now, before the cache is sized.
        self.all_gather(self.all_reduce(torch.zeros(1024, 1024, device=device)))

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._joined:
            x = x.contiguous()
            torch.ops.batching.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' columns side by side."""
        if not self._joined:
            return x.repeat(1, self.ranks)
        out = x.new_empty(self.ranks, *x.shape)
        torch.ops.batching.all_gather(out, x.contiguous())
        return out.transpose(0, 1).flatten(1)

    def with_collectives(self, kernels: Kernels) -> Kernels:
        """Add an all-reduce to the two kernels whose results the ranks must share."""

        def sample(logits: Tensor, rows: Tensor, positions: Tensor, state: SamplerState, out: Tensor) -> None:
            """All go on with the first rank's tokens: unlike GPUs round in other ways, and would part at a tie."""
            kernels.sample(logits, rows, positions, state, out)
            tokens = self.all_reduce(out[: len(rows)].mul_(int(self.rank == 0)))
            # Row -1 is the one for padding.
            state.tokens.index_put_((rows, positions.clamp(max=state.tokens.shape[1] - 1)), tokens.clamp(min=0))

        def combine_experts(*arguments: Any) -> Tensor:
            return self.all_reduce(kernels.combine(*arguments))

        return replace(kernels, sample=sample, combine=combine_experts)
