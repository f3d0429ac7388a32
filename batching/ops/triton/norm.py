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
    wide = total.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * tl.load(weight + columns, live, 0.0)
    normed = normed.to(out.dtype.element_ty)
    if order is not None:
        normed = tl.gather(normed, tl.load(order + columns, live, 0), 0)
    tl.store(out + at, normed, live)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    tokens, width = x.shape
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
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
    heads, dims = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    columns, live = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    wide = tl.load(x + token * HEADS * DIM + columns, live, 0.0).to(tl.float32)
    gate = tl.load(gates + token * GATE_STRIDE + columns, live, 0.0).to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1) / DIM + eps)[:, None] * tl.load(weight + dims, dims < DIM, 0.0)
    gated = (normed * gate * tl.sigmoid(gate)).to(out.dtype.element_ty)
    if order is not None:
        source = tl.reshape(tl.load(order + columns, live, 0), (BLOCK_HEADS * DIMS,))
        gathered = tl.gather(tl.reshape(gated, (BLOCK_HEADS * DIMS,)), source // DIM * DIMS + source % DIM, 0)
        gated = tl.reshape(gathered, (BLOCK_HEADS, DIMS))
    tl.store(out + token * HEADS * DIM + columns, gated, live)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
    out, heads = torch.empty_like(x), x.shape[1] // len(weight)
    block_heads = _GATED_HEADS if order is None else triton.next_power_of_2(heads)
    sizes = {"HEADS": heads, "DIM": len(weight), "GATE_STRIDE": gate.stride(0), "BLOCK_HEADS": block_heads}
    grid = len(x), triton.cdiv(heads, block_heads)
    launch(gated_norm_kernel, grid, x, gate, weight, order, out, eps, **sizes, num_warps=4 if order is None else 8)
    return out
