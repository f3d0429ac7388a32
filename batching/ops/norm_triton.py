import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.jit import jit
from batching.ops.launch import launch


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
