"""RoPE and the write to the KV cache, for multi-head latent attention (MLA)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.ops.attention_metadata import AttentionMetadata, LayerCache


class LatentQKV(NamedTuple):
    """A LatentQKV holds a step's projections. Each is a view whose last axis is contiguous."""

    rotary_queries: Tensor  # [tokens, heads, 2 * pairs]
    latent_queries: Tensor  # [tokens, heads, latent], contiguous
    rotary_keys: Tensor  # [tokens, 2 * pairs], for all heads
    latents: Tensor  # [tokens, latent], before their norm; the tokens are as far apart as those of the keys


def latent_store(
    projected: LatentQKV,
    rotation: Tensor,
    interleaved: bool,
    norm: Tensor,
    eps: float,
    cache: LayerCache,
    batch: AttentionMetadata,
) -> Tensor:
    """Stores the rotated keys as keys and the normed latents as values. Returns the queries that `attend` takes.

    `rotation` is as for `rope_store`. If `interleaved`, a pair comes in as two neighbours. It goes out in halves.
    """
    cos, sin = rotation.chunk(2, dim=1)

    def rotated(x: Tensor) -> Tensor:
        first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=2)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=2)

    latents = F.rms_norm(projected.latents.float(), norm.shape, norm, eps)
    cache.write(batch.write_rows, rotated(projected.rotary_keys[:, None])[:, 0], latents)
    return torch.cat((rotated(projected.rotary_queries).to(projected.latents.dtype), projected.latent_queries), dim=2)
