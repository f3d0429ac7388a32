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
    gains: tl.tensor,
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
    token, each = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(logits + token * stride + each, each < COUNT, float("-inf")).to(tl.float32)
    # Integers in the floats' order, with NaN lowest. A warp finds the largest of those in one instruction.
    bits = tl.where(values == values, values, float("-inf")).to(tl.int32, bitcast=True)
    keys, ranks = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = each == tl.min(tl.where(keys == tl.max(keys), each, BLOCK))
        keys, ranks = tl.where(best, _TAKEN, keys), tl.where(best, rank, ranks)
    chosen, shares = ranks < TOP_K, tl.exp(values - tl.max(values))
    shares /= tl.sum(tl.where(chosen, shares, 0.0) if RENORMALIZE else shares)
    if gains is not None:
        shares *= tl.load(gains + each, chosen, 0.0)
    is_real = token < tl.load(real_tokens, is_padded != 0, token + 1)
    tl.store(experts + token * TOP_K + ranks, tl.where(is_real, each, -1), chosen)
    tl.store(weights + token * TOP_K + ranks, tl.where(is_real, shares, 0.0), chosen)


def route(
    logits: Tensor, top_k: int, renormalize: bool, gains: Tensor | None, real_tokens: Tensor | None = None
) -> Routes:
    tokens, count = logits.shape
    routes = Routes(*(logits.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    constants = {"COUNT": count, "TOP_K": top_k, "RENORMALIZE": renormalize, "BLOCK": triton.next_power_of_2(count)}
    padding = (routes.experts, 0) if real_tokens is None else (real_tokens, 1)  # one compiled kernel serves both
    launch(route_kernel, (tokens,), logits, gains, *routes, *padding, logits.stride(0), **constants, num_warps=1)
    return routes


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
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    routed = columns < tl.where(tl.load(experts + token * TOP_K) >= 0, WIDTH, 0)  # the slots of padding are undefined
    for rank in tl.static_range(TOP_K):
        slot = token * TOP_K + rank
        total += tl.load(slots + slot * WIDTH + columns, routed, 0.0) * tl.load(weights + slot)
    if shared is not None:
        gate = tl.sigmoid(tl.load(shared_gate + token * gate_stride).to(tl.float32))
        total += tl.load(shared + token * WIDTH + columns, live, 0.0) * gate
    tl.store(out + token * WIDTH + columns, total, live)


def combine(slots: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    (tokens, top_k), width = routes.weights.shape, slots.shape[1]
    out = slots.new_empty(tokens, width)
    shared, stride = (None, 0) if shared_gate is None else (shared, shared_gate.stride(0))
    arguments = slots, *routes, shared, shared_gate, out, stride
    launch(combine_kernel, (tokens, triton.cdiv(width, _BLOCK)), *arguments, WIDTH=width, TOP_K=top_k, BLOCK=_BLOCK)
    return out
