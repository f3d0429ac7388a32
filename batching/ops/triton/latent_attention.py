"""The Triton kernel of latent attention's write to the KV cache. Its reference says what it does."""

import triton
import triton.language as tl
from torch import Tensor

from batching.ops.attention_metadata import PEAK_CODE, AttentionMetadata, LayerCache
from batching.ops.reference.latent_attention import LatentQKV
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch
from batching.types.step import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_PEAK_CODE = tl.constexpr(PEAK_CODE)


@jit
def _rotated(source: tl.tensor, rotation: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, triton.next_power_of_2(2 * PAIRS))
    live = dims < 2 * PAIRS
    pairs = dims % PAIRS
    first = tl.load(source + (2 * pairs if INTERLEAVED else pairs), live, 0.0).to(tl.float32)
    second = tl.load(source + (2 * pairs + 1 if INTERLEAVED else pairs + PAIRS), live, 0.0).to(tl.float32)
    cos = tl.load(rotation + pairs)
    sin = tl.load(rotation + PAIRS + pairs)
    return tl.where(dims < PAIRS, first * cos - second * sin, second * cos + first * sin)


@jit
def _store(x: tl.tensor, target: tl.tensor, peaks: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr) -> None:
    if peaks is not None:
        peak = tl.max(tl.abs(x))
        tl.store(peaks + slot, peak)
        x = tl.floor(x * (_PEAK_CODE / tl.maximum(peak, 1e-30)) + 0.5)
    dims = tl.arange(0, x.shape[0])
    tl.store(target + slot * WIDTH + dims, x, dims < WIDTH)


@jit
def latent_store_kernel(
    rotary_queries: tl.tensor,
    latent_queries: tl.tensor,
    rotary_keys: tl.tensor,
    latents: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_peaks: tl.tensor,
    value_peaks: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_width: int,
    query_token_stride: int,
    key_token_stride: int,
    HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    LATENT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """One token, and one of its query heads or, after those, what it leaves in the cache."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    rotation += token * 2 * PAIRS
    dims = tl.arange(0, triton.next_power_of_2(LATENT))
    if head < HEADS:
        source = rotary_queries + token * query_token_stride + head * HEAD_STRIDE
        query = out + (token * HEADS + head) * (2 * PAIRS + LATENT)
        _store(_rotated(source, rotation, PAIRS, INTERLEAVED), query, None, 0, 2 * PAIRS)
        latent_query = tl.load(latent_queries + (token * HEADS + head) * LATENT + dims, dims < LATENT)
        tl.store(query + 2 * PAIRS + dims, latent_query, dims < LATENT)
    else:
        position = tl.load(positions + token)
        page = tl.load(page_table + tl.load(rows + token) * table_width + position // _PAGE).to(tl.int64)
        slot = page * _PAGE + position % _PAGE
        key = _rotated(rotary_keys + token * key_token_stride, rotation, PAIRS, INTERLEAVED)
        _store(key, key_cache, key_peaks, slot, 2 * PAIRS)
        latent = tl.load(latents + token * key_token_stride + dims, dims < LATENT, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * tl.load(norm + dims, dims < LATENT, 0.0)
        _store(latent, value_cache, value_peaks, slot, LATENT)


def latent_store(
    projected: LatentQKV,
    rotation: Tensor,
    interleaved: bool,
    norm: Tensor,
    eps: float,
    cache: LayerCache,
    batch: AttentionMetadata,
) -> Tensor:
    tokens, heads, rotary_dim = projected.rotary_queries.shape
    out = projected.latents.new_empty(tokens, heads, rotary_dim + len(norm))
    launch(
        latent_store_kernel,
        (tokens, heads + 1),
        *projected,
        rotation,
        norm,
        eps,
        out,
        cache.keys,
        cache.values,
        cache.key_peaks,
        cache.value_peaks,
        batch.rows,
        batch.positions,
        batch.page_table,
        batch.page_table.shape[1],
        projected.rotary_queries.stride(0),
        projected.latents.stride(0),
        HEADS=heads,
        HEAD_STRIDE=projected.rotary_queries.stride(1),
        PAIRS=rotary_dim // 2,
        LATENT=len(norm),
        INTERLEAVED=interleaved,
        num_warps=1,
    )
    return out
