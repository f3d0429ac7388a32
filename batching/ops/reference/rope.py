"""Rotary position embedding (RoPE), fused with the write to the KV cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.attention_metadata import AttentionMetadata, LayerCache


class QKV(NamedTuple):
    """These are views of [tokens, heads, head_dim] into one tensor.

    A layer that reads another's KV cache has only queries.
    """

    queries: Tensor
    keys: Tensor | None = None
    values: Tensor | None = None


class HeadNorms(NamedTuple):
    """HeadNorms are the weights of RMSNorms over each head, [head_dim], which come before the rotation."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    eps: float = 0.0


def rope_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """The rotation that `rope_store` takes. `positions` is [tokens], or [tokens, pairs] if each pair has its own."""
    angles = positions.view(len(positions), -1) * frequencies
    return torch.stack((angles.cos(), angles.sin()), dim=1).mul_(scale)


def rope_store(heads: QKV, rotation: Tensor, norms: HeadNorms, cache: LayerCache, batch: AttentionMetadata) -> Tensor:
    """Stores the rotated keys and the values, and returns the rotated queries.

    `rotation` is [tokens, 2, pairs]: cosines, then sines. It rotates the first 2 * pairs numbers of each head.
    For a 4-bit cache, all three are then taken into its basis.
    """
    cos, sin = rotation.chunk(2, dim=1)
    pairs = rotation.shape[2]

    def normed(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else F.rms_norm(x.float(), weight.shape, weight, norms.eps)

    def rotated(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split((pairs, 2 * pairs), dim=2)
        return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=2)

    if heads.keys is not None and heads.values is not None:
        keys = cache.rotate(rotated(normed(heads.keys, norms.keys)))
        values = cache.rotate(normed(heads.values, norms.values))
        cache.write(batch.write_rows, keys.flatten(0, 1), values.flatten(0, 1))
    return cache.rotate(rotated(normed(heads.queries, norms.queries))).to(heads.queries.dtype)
