"""Rotary position embedding, with the write to the cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.batch import Batch, LayerCache


class HeadNorm(NamedTuple):
    """An RMS norm over each query and key head, applied before the rotation."""

    queries: Tensor  # [head_dim]
    keys: Tensor
    eps: float


def rope_store(qkv: Tensor, rotation: Tensor, norm: HeadNorm | None, cache: LayerCache, batch: Batch) -> Tensor:
    """Store the rotated keys and the values, and return the rotated queries, [tokens, heads, head_dim].

    `rotation` is [tokens, 2, head_dim / 2]: cosines, then sines.
    """
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    turned, values = heads[:, :-kv_heads].float(), heads[:, -kv_heads:]
    if norm is not None:
        turned = F.rms_norm(turned, (head_dim,), None, norm.eps)
        turned[:, :-kv_heads] *= norm.queries
        turned[:, -kv_heads:] *= norm.keys
    (first, second), (cos, sin) = turned.chunk(2, dim=2), rotation.chunk(2, dim=1)
    turned = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=2).to(qkv.dtype)
    cache.keys.view(-1, head_dim).index_copy_(0, batch.write_rows, turned[:, -kv_heads:].flatten(0, 1))
    cache.values.view(-1, head_dim).index_copy_(0, batch.write_rows, values.flatten(0, 1))
    return turned[:, :-kv_heads].contiguous()
