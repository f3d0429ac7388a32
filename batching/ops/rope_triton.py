import triton
import triton.language as tl
from torch import Tensor

from batching.ops.batch import Batch, LayerCache
from batching.ops.jit import jit
from batching.ops.launch import launch
from batching.ops.rope import HeadNorm
from batching.records import PAGE_TOKENS


@jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Rotate HEADS adjacent heads from `source` to `target`."""
    heads, dims = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, cos.shape[0])[None, :]
    at, live = heads * 2 * HALF + dims, (heads < HEADS) & (dims < HALF)
    first = tl.load(source + at, live, 0.0).to(tl.float32)
    second = tl.load(source + HALF + at, live, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first *= scale * tl.load(norm + dims, dims < HALF, 0.0).to(tl.float32)
        second *= scale * tl.load(norm + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    tl.store(target + at, first * cos[None, :] - second * sin[None, :], live)
    tl.store(target + HALF + at, second * cos[None, :] + first * sin[None, :], live)


@jit
def rope_store_kernel(
    qkv: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_width: int,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One token, one KV head, and the GROUP query heads that share it."""
    HALF: tl.constexpr = DIM // 2
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pairs, dims = tl.arange(0, triton.next_power_of_2(HALF)), tl.arange(0, triton.next_power_of_2(DIM))
    cos = tl.load(rotation + token * DIM + pairs, pairs < HALF, 0.0)
    sin = tl.load(rotation + token * DIM + HALF + pairs, pairs < HALF, 0.0)
    position = tl.load(positions + token)
    page = tl.load(page_table + tl.load(rows + token) * table_width + position // PAGE).to(tl.int64)
    slot = ((page * KV_HEADS + head) * PAGE + position % PAGE) * DIM

    qkv += token * (GROUP + 2) * KV_HEADS * DIM
    target = queries + (token * KV_HEADS + head) * GROUP * DIM
    _rotate(qkv + head * GROUP * DIM, target, cos, sin, query_norm, eps, GROUP, HALF)
    key = qkv + (GROUP * KV_HEADS + head) * DIM
    _rotate(key, keys + slot, cos, sin, key_norm, eps, 1, HALF)
    tl.store(values + slot + dims, tl.load(key + KV_HEADS * DIM + dims, dims < DIM), dims < DIM)


def rope_store(qkv: Tensor, rotation: Tensor, norm: HeadNorm | None, cache: LayerCache, batch: Batch) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    tokens, heads = len(qkv), qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, head_dim)
    launch(
        rope_store_kernel,
        (tokens, kv_heads),
        qkv,
        rotation,
        *(norm or (None, None, 0.0)),
        queries,
        *cache,
        batch.rows,
        batch.positions,
        batch.page_table,
        batch.page_table.shape[1],
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=PAGE_TOKENS,
        num_warps=1,
    )
    return queries
