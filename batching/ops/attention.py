"""Causal attention over a paged cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.batch import Batch, LayerCache


def attend(queries: Tensor, cache: LayerCache, batch: Batch, window: int) -> Tensor:
    """[tokens, heads, head_dim] to [tokens, heads * head_dim]. A query sees `window` tokens, itself included."""
    out, head_dim = torch.zeros_like(queries), queries.shape[2]
    for group in batch.groups:
        shape = len(group.tokens), batch.kv_heads, -1, head_dim
        keys, values = (part.view(-1, head_dim).index_select(0, group.cache_rows).view(shape) for part in cache)
        visible = (group.distances >= 0) & (group.distances < window)
        chosen = queries[group.tokens].transpose(1, 2)
        if chosen.shape[2] == 1:  # Heads that share keys stand in as queries, so the keys are read once.
            mixed = F.scaled_dot_product_attention(chosen.reshape(shape), keys, values, visible).reshape(chosen.shape)
        else:
            mixed = F.scaled_dot_product_attention(chosen, keys, values, visible, enable_gqa=True)
        out[group.tokens] = mixed.transpose(1, 2)
    return out.flatten(1)
