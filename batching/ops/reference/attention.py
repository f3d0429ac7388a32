"""Causal attention over a paged KV cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.attention_metadata import AttentionMetadata, LayerCache


def attend(queries: Tensor, cache: LayerCache, batch: AttentionMetadata, scale: float, sinks: Tensor | None) -> Tensor:
    """[tokens, heads, head_dim] to [tokens, heads * head_dim]. A sink is a head's score for attending to nothing.

    The queries are in the cache's basis, as `rope_store` leaves them. The result is in the model's.
    In latent attention, a head's result has the width of the latent.
    """
    out = queries.new_zeros(*queries.shape[:2], batch.latent or queries.shape[2])
    for group in batch.groups:
        by_kv_head = len(group.tokens), batch.kv_heads, -1
        keys, values = (part.unflatten(0, by_kv_head) for part in cache.read(group.cache_rows, queries.dtype))
        if batch.latent:
            keys = torch.cat((keys, values), dim=3)
        q = queries[group.tokens].transpose(1, 2)  # [sequences, heads, tokens, head_dim]
        result_shape = *q.shape[:3], -1
        if q.shape[2] == 1:  # the heads that share keys stand in as tokens, so that the keys are read once
            q = q.reshape(*by_kv_head, q.shape[3])
        if batch.score_cap:
            result = _attend_with_cap(q, keys, values, group.visible, scale, sinks, batch.score_cap)
        else:
            mask = group.visible
            if sinks is not None:  # as one more key and value, both zero
                keys = F.pad(keys, (0, 0, 0, 1))
                values = F.pad(values, (0, 0, 0, 1))
                mask = _with_sinks(torch.where(mask, 0, -math.inf), sinks, q).to(q.dtype)
            result = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)
        out[group.tokens] = result.reshape(result_shape).transpose(1, 2)
    return cache.rotate(out).to(out.dtype).flatten(1)


def _attend_with_cap(
    q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None, cap: float
) -> Tensor:
    """Written out, as SDPA has no way to change its scores."""
    keys, values = (part.float().repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (keys, values))
    scores = torch.tanh(q.float() @ keys.mT * (scale / cap)) * cap
    scores = torch.where(visible, scores, -math.inf)
    weights = scores.softmax(3) if sinks is None else _with_sinks(scores, sinks, q).softmax(3)[..., :-1]
    return (weights @ values).to(q.dtype)


def _with_sinks(key_scores: Tensor, sinks: Tensor, q: Tensor) -> Tensor:
    """Adds a last column with each query's sink."""
    sequences, heads, tokens, _ = q.shape
    sink_scores = sinks.view(heads, -1, 1).expand(sequences, heads, tokens, 1)
    return torch.cat((key_scores.expand(sequences, heads, tokens, -1), sink_scores), dim=3)
