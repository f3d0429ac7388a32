"""Causal attention over a paged cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.batch import Batch, LayerCache


def attend(queries: Tensor, cache: LayerCache, batch: Batch, scale: float, sinks: Tensor | None) -> Tensor:
    """[tokens, heads, head_dim] to [tokens, heads * head_dim]. A sink is a head's score for attending to nothing."""
    out, (_, heads, head_dim) = torch.zeros_like(queries), queries.shape
    for group in batch.groups:
        shape = len(group.tokens), batch.kv_heads, -1, head_dim
        keys, values = (part.view(shape) for part in cache.read(group.cache_rows, queries.dtype))
        chosen, mask = queries[group.tokens].transpose(1, 2), group.visible
        # For one token, the heads that share keys stand in as queries, so the keys are read once.
        asking = chosen.reshape(shape) if chosen.shape[2] == 1 else chosen
        if sinks is not None:
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            lead = asking.shape[:3]
            sunk = sinks.view(lead[1], heads // lead[1], 1).expand(*lead, 1)
            mask = torch.cat((torch.where(mask, 0, -math.inf).expand(*lead, -1), sunk), dim=3).to(queries.dtype)
        mixed = F.scaled_dot_product_attention(asking, keys, values, mask, scale=scale, enable_gqa=True)
        out[group.tokens] = mixed.reshape(chosen.shape).transpose(1, 2)
    return out.flatten(1)
