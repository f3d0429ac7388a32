"""What the ranks say to each other, over torch.distributed."""

from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from batching.ops.kernels import Kernels
from batching.ops.reference.sampling import SamplerState

# For a rank that lives but does not answer. The main process sees at once when one dies.
_PATIENCE = {"nccl": timedelta(minutes=2), "gloo": timedelta(minutes=10)}


def _add_up(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def _gather(out: Tensor, x: Tensor) -> Tensor:
    dist.all_gather(list(out), x)
    return out


# As operators that change their first argument, which is how a CPU's recording knows to repeat them.
_LIBRARY = torch.library.Library("batching", "FRAGMENT")
_LIBRARY.impl(_LIBRARY.define("add_up(Tensor(a!) x) -> Tensor(a!)"), _add_up, "CompositeExplicitAutograd")
_LIBRARY.impl(_LIBRARY.define("gather(Tensor(a!) out, Tensor x) -> Tensor(a!)"), _gather, "CompositeExplicitAutograd")


class TensorParallelGroup:
    """Until it joins, a rank computes alone. So each can try its kernels, and start over, at its own pace."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self._joined = rank, ranks, False

    def join(self, device: torch.device, meeting_file: str) -> None:
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        if not dist.is_initialized():
            store = dist.FileStore(meeting_file, self.ranks)  # type: ignore[attr-defined]
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.ranks, timeout=_PATIENCE[backend], device_id=gpu
            )
        self._joined = True
        # NCCL takes its buffers now, before the cache is sized.
        self.gather(self.add_up(torch.zeros(1024, 1024, device=device)))

    def add_up(self, x: Tensor) -> Tensor:
        if self._joined:
            torch.ops.batching.add_up(x := x.contiguous())
        return x

    def gather(self, x: Tensor) -> Tensor:
        """The ranks' columns side by side."""
        if not self._joined:
            return x.repeat(1, self.ranks)
        torch.ops.batching.gather(out := x.new_empty(self.ranks, *x.shape), x.contiguous())
        return out.transpose(0, 1).flatten(1)

    def share(self, kernels: Kernels) -> Kernels:
        def sample(logits: Tensor, rows: Tensor, places: Tensor, state: SamplerState, out: Tensor) -> None:
            """All go on with the first rank's tokens: unlike GPUs round in other ways, and would part at a tie."""
            kernels.sample(logits, rows, places, state, out)
            tokens = self.add_up(out[: len(rows)].mul_(int(self.rank == 0)))
            # Row -1 is the one for padding.
            state.tokens.index_put_((rows, places.clamp(max=state.tokens.shape[1] - 1)), tokens.clamp(min=0))

        return replace(kernels, sample=sample, combine=lambda *given: self.add_up(kernels.combine(*given)))
