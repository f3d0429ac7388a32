"""The Triton kernels of MoE routing. ops/reference/moe.py says what they do, and grouped_matmul.py runs the experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.reference.moe import Routes
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_BLOCK = 512
_TAKEN = tl.constexpr(-(1 << 31))


@jit
def route_kernel(
    logits: tl.tensor,
    expert_scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    real_tokens: tl.tensor,
    is_padded: int,
    stride: int,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    ids = tl.arange(0, BLOCK)
    values = tl.load(logits + token * stride + ids, ids < COUNT, float("-inf")).to(tl.float32)
    # Integers in the floats' order, with NaN lowest. A warp finds the largest of those in one instruction.
    bits = tl.where(values == values, values, float("-inf")).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    ranks = tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = ids == tl.min(tl.where(keys == tl.max(keys), ids, BLOCK))
        keys = tl.where(best, _TAKEN, keys)
        ranks = tl.where(best, rank, ranks)
    chosen = ranks < TOP_K
    probabilities = tl.exp(values - tl.max(values))
    probabilities /= tl.sum(tl.where(chosen, probabilities, 0.0) if RENORMALIZE else probabilities)
    if expert_scales is not None:
        probabilities *= tl.load(expert_scales + ids, chosen, 0.0)
    is_real = token < tl.load(real_tokens, is_padded != 0, token + 1)
    tl.store(experts + token * TOP_K + ranks, tl.where(is_real, ids, -1), chosen)
    tl.store(weights + token * TOP_K + ranks, tl.where(is_real, probabilities, 0.0), chosen)


def route(
    logits: Tensor, top_k: int, renormalize: bool, expert_scales: Tensor | None, real_tokens: Tensor | None = None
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
        experts,
        weights,
        real_tokens if is_padded else experts,  # a stand-in that is not read, so that one compiled kernel serves both
        int(is_padded),
        logits.stride(0),
        COUNT=expert_count,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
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
        gate = tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
        total += tl.load(shared + token * WIDTH + columns, live, 0.0) * gate
    tl.store(out + token * WIDTH + columns, total, live)


def combine(slots: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    tokens, top_k = routes.weights.shape
    width = slots.shape[1]
    out = slots.new_empty(tokens, width)
    if shared_gate is None:
        shared = None
    gate_stride = 0 if shared_gate is None else shared_gate.stride(0)
    args = slots, *routes, shared, shared_gate, out, gate_stride
    launch(combine_kernel, (tokens, triton.cdiv(width, _BLOCK)), *args, WIDTH=width, TOP_K=top_k, BLOCK=_BLOCK)
    return out
