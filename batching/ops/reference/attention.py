"""Causal attention over a paged KV cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.attention_metadata import AttentionMetadata, LayerCache


def attend(queries: Tensor, cache: LayerCache, batch: AttentionMetadata, scale: float, sinks: Tensor | None) -> Tensor:
    """[tokens, heads, head_dim] to [tokens, heads * head_dim]. A sink is a head's score for attending to nothing."""
    out = torch.zeros_like(queries)
    head_dim = queries.shape[2]
    for group in batch.groups:
        by_kv_head = len(group.tokens), batch.kv_heads, -1, head_dim
        keys, values = (part.view(by_kv_head) for part in cache.read(group.cache_rows, queries.dtype))
        q = queries[group.tokens].transpose(1, 2)  # [sequences, heads, tokens, head_dim]
        result_shape = q.shape
        if q.shape[2] == 1:  # the heads that share keys stand in as tokens, so that the keys are read once
            q = q.reshape(by_kv_head)
        mask = group.visible
        if sinks is not None:  # as one more key and value, both zero
            keys = F.pad(keys, (0, 0, 0, 1))
            values = F.pad(values, (0, 0, 0, 1))
            mask = _mask_with_sinks(mask, sinks, q)
        result = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)
        out[group.tokens] = result.reshape(result_shape).transpose(1, 2)
    return out.flatten(1)


def _mask_with_sinks(visible: Tensor, sinks: Tensor, q: Tensor) -> Tensor:
    """An additive mask whose last column is each query's sink."""
    sequences, heads, tokens, _ = q.shape
    key_scores = torch.where(visible, 0, -math.inf).expand(sequences, heads, tokens, -1)
    sink_scores = sinks.view(heads, -1, 1).expand(sequences, heads, tokens, 1)
    return torch.cat((key_scores, sink_scores), dim=3).to(q.dtype)
