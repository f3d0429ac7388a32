"""The Triton kernels of RMSNorm. ops/reference/norm.py says what they do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_GATED_HEADS = 8  # in one program


@jit
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + at, live, 0.0)
    if residual is not None:
        total += tl.load(residual + at, live, 0.0)
        tl.store(residual + at, total, live)
    x_32 = total.to(tl.float32)
    normed = x_32 * tl.rsqrt(tl.sum(x_32 * x_32) / WIDTH + eps) * tl.load(weight + columns, live, 0.0)
    normed = normed.to(out.dtype.element_ty)
    if order is not None:
        normed = tl.gather(normed, tl.load(order + columns, live, 0), 0)
    tl.store(out + at, normed, live)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = max(1, min(8, block // 256))
    launch(add_norm_kernel, (tokens,), x, residual, weight, order, out, eps, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


@jit
def gated_norm_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """One token and some of its heads, or all of them if there is an order."""
    DIMS: tl.constexpr = triton.next_power_of_2(DIM)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    columns = heads * DIM + dims
    live = (heads < HEADS) & (dims < DIM)
    x_32 = tl.load(x + token * HEADS * DIM + columns, live, 0.0).to(tl.float32)
    gate = tl.load(gates + token * GATE_STRIDE + columns, live, 0.0).to(tl.float32)
    normed = x_32 * tl.rsqrt(tl.sum(x_32 * x_32, 1) / DIM + eps)[:, None] * tl.load(weight + dims, dims < DIM, 0.0)
    gated = (normed * gate * tl.sigmoid(gate)).to(out.dtype.element_ty)
    if order is not None:
        source = tl.reshape(tl.load(order + columns, live, 0), (BLOCK_HEADS * DIMS,))
        gathered = tl.gather(tl.reshape(gated, (BLOCK_HEADS * DIMS,)), source // DIM * DIMS + source % DIM, 0)
        gated = tl.reshape(gathered, (BLOCK_HEADS, DIMS))
    tl.store(out + token * HEADS * DIM + columns, gated, live)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    head_dim = len(weight)
    heads = x.shape[1] // head_dim
    block_heads = _GATED_HEADS if order is None else triton.next_power_of_2(heads)
    out = torch.empty_like(x)
    launch(
        gated_norm_kernel,
        (len(x), triton.cdiv(heads, block_heads)),
        x,
        gate,
        weight,
        order,
        out,
        eps,
        HEADS=heads,
        DIM=head_dim,
        GATE_STRIDE=gate.stride(0),
        BLOCK_HEADS=block_heads,
        num_warps=4 if order is None else 8,
    )
    return out
