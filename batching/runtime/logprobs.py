"""The model's own logprobs, before temperature, bias and penalties. They run eagerly, on the rows that ask."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batching.records import Logprobs, Work
from batching.runtime.device import Device


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    wanted: dict[int, int]  # alternatives, by index of the Work
    chosen: Tensor
    top_values: Tensor
    top_tokens: Tensor

    @classmethod
    def launch(
        cls, work: tuple[Work, ...], logits: Tensor, sampled: Tensor, device: Device
    ) -> "PendingLogprobs | None":
        wanted = {index: each.top_logprobs for index, each in enumerate(work) if each.top_logprobs is not None}
        if not wanted:
            return None
        rows = device.stage(np.array(list(wanted))).to(device.torch, non_blocking=True)
        logprobs = logits[rows].log_softmax(dim=1, dtype=torch.float32).clamp_(min=-9999)  # JSON has no infinity
        chosen = logprobs.gather(1, sampled[rows, None].long().clamp_(min=0))
        top = logprobs.topk(min(max(wanted.values()), logits.shape[1]))
        return cls(wanted, *map(device.fetch, (chosen, top.values, top.indices)))

    def read(self) -> dict[int, tuple[Logprobs, ...]]:
        rows = zip(
            self.wanted.items(), self.chosen.tolist(), self.top_tokens.tolist(), self.top_values.tolist(), strict=True
        )
        return {
            index: (Logprobs(chosen, tuple(zip(tokens[:count], values, strict=False))),)
            for (index, count), (chosen,), tokens, values in rows
        }
