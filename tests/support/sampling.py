"""Calls the sampling kernel by itself."""

import torch

from batching.ops.reference.sampling import SamplerState, SamplingControls

PLAIN = SamplingControls(1.0, 0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0, False)


def state_for(controls, vocabulary):
    rows = len(controls)
    return SamplerState(
        torch.zeros(rows, 8, dtype=torch.int32),
        torch.tensor(controls, dtype=torch.float32),
        torch.arange(-rows, rows, dtype=torch.int32).view(rows, 2),
        torch.zeros(rows, vocabulary),
        torch.zeros(rows, vocabulary, dtype=torch.int8),
    )


def draw(kernels, logits, state, rows=None, place=0):
    rows = torch.arange(len(logits)) if rows is None else torch.tensor(rows)
    out = torch.full((len(logits),), -7, dtype=torch.int32)
    kernels.sample(logits, rows.int(), torch.full_like(out, place), state, out)
    return out.tolist()
