"""The Triton kernels of MoE routing. ops/reference/moe.py says what they do, and grouped_matmul.py runs the experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference.moe import SOFTMAX, SUM_EPS, Routes, Scoring
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_BLOCK = 512
_TAKEN = tl.constexpr(-(1 << 31))
_SUM_EPS = tl.constexpr(SUM_EPS)


@jit
def _nan_lowest(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, values, float("-inf"))


@jit
def _ranks(values: tl.tensor, BEST: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The place of each of the `BEST` highest values, and `BEST` for the others. Of equal ones the first wins."""
    ids = tl.arange(0, BLOCK)
    # Integers in the floats' order. A warp finds the largest of those in one instruction.
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    ranks = tl.full((BLOCK,), BEST, tl.int32)
    for rank in tl.static_range(BEST):
        best = ids == tl.min(tl.where(keys == tl.max(keys), ids, BLOCK))
        keys = tl.where(best, _TAKEN, keys)
        ranks = tl.where(best, rank, ranks)
    return ranks


@jit
def _within_best_groups(
    merits: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BY_BEST_TWO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    ids = tl.arange(0, BLOCK)
    group_merits = tl.full((BLOCK,), float("-inf"), tl.float32)  # each expert holds its group's
    for group in tl.static_range(GROUPS):
        is_member = ids // GROUP_SIZE == group
        own = tl.where(is_member, merits, float("-inf"))
        merit = tl.max(own)
        if BY_BEST_TWO:
            first = tl.min(tl.where(own == merit, ids, BLOCK))
            merit += tl.max(tl.where(ids == first, float("-inf"), own))
        group_merits = tl.where(is_member, merit, group_merits)
    kept = tl.full((BLOCK,), float("-inf"), tl.float32)
    for _ in tl.static_range(TOP_GROUPS):
        first = tl.min(tl.where(group_merits == tl.max(group_merits), ids, BLOCK))
        is_member = ids // GROUP_SIZE == first // GROUP_SIZE
        kept = tl.where(is_member, merits, kept)
        group_merits = tl.where(is_member, float("-inf"), group_merits)
    return kept


@jit
def route_kernel(
    logits: tl.tensor,
    expert_scales: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    real_tokens: tl.tensor,
    is_padded: int,
    stride: int,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    RANKS_BY_LOGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    ids = tl.arange(0, BLOCK)
    values = tl.load(logits + token * stride + ids, ids < COUNT, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        scores = tl.exp(values - tl.max(values))
        if not (RENORMALIZE and RANKS_BY_LOGITS):  # or the sum cancels out
            scores /= tl.sum(scores)
    if RANKS_BY_LOGITS:
        merits = _nan_lowest(values)
    else:
        merits = scores
        if bias is not None:
            merits += tl.load(bias + ids, ids < COUNT, 0.0)
        merits = tl.where(ids < COUNT, _nan_lowest(merits), float("-inf"))
        if TOP_GROUPS < GROUPS:
            merits = _within_best_groups(merits, COUNT // GROUPS, GROUPS, TOP_GROUPS, SIGMOID, BLOCK)
    ranks = _ranks(merits, TOP_K, BLOCK)
    chosen = ranks < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + _SUM_EPS
    if expert_scales is not None:
        scores *= tl.load(expert_scales + ids, chosen, 0.0)
    is_real = token < tl.load(real_tokens, is_padded != 0, token + 1)
    tl.store(experts + token * TOP_K + ranks, tl.where(is_real, ids, -1), chosen)
    tl.store(weights + token * TOP_K + ranks, tl.where(is_real, scores, 0.0), chosen)


def route(
    logits: Tensor,
    top_k: int,
    renormalize: bool,
    expert_scales: Tensor | None,
    scoring: Scoring = SOFTMAX,
    real_tokens: Tensor | None = None,
) -> Routes:
    tokens, expert_count = logits.shape
    experts = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    is_padded = real_tokens is not None
    launch(
        route_kernel,
        (tokens,),
        logits,
        expert_scales,
        scoring.bias,
        experts,
        weights,
        real_tokens if is_padded else experts,  # a stand-in that is not read, so that one compiled kernel serves both
        int(is_padded),
        logits.stride(0),
        COUNT=expert_count,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        SIGMOID=scoring.sigmoid,
        GROUPS=scoring.groups,
        TOP_GROUPS=scoring.top_groups,
        RANKS_BY_LOGITS=scoring.ranks_by_logits,
        BLOCK=triton.next_power_of_2(expert_count),
        num_warps=1,
    )
    return Routes(experts, weights)


@jit
def combine_kernel(
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    routed = columns < tl.where(tl.load(experts + token * TOP_K) >= 0, WIDTH, 0)  # the slots of padding are undefined
    for rank in tl.static_range(TOP_K):
        slot = token * TOP_K + rank
        total += tl.load(slots + slot * WIDTH + columns, routed, 0.0) * tl.load(weights + slot)
    if shared is not None:
        shared_output = tl.load(shared + token * WIDTH + columns, live, 0.0).to(tl.float32)
        if shared_gate is not None:
            shared_output *= tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
        total += shared_output
    tl.store(out + token * WIDTH + columns, total, live)


def combine(slots: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    tokens, top_k = routes.weights.shape
    width = slots.shape[1]
    out = slots.new_empty(tokens, width)
    gate_stride = 0 if shared_gate is None else shared_gate.stride(0)
    args = slots, *routes, shared, shared_gate, out, gate_stride
    launch(combine_kernel, (tokens, triton.cdiv(width, _BLOCK)), *args, WIDTH=width, TOP_K=top_k, BLOCK=_BLOCK)
    return out
