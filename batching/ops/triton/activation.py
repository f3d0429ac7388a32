"""The Triton kernel of gated activations. ops/reference/activation.py says what it does."""

import triton
import triton.language as tl
from torch import Tensor

from batching.layers.specs import Activation
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_BLOCK = 1024


@jit
def activate_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    sharpness: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDES: tl.constexpr,  # of gates by token and by head, and of ups by token
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    source = columns if order is None else tl.load(order + columns, live, 0)
    in_gates = source if HEAD == WIDTH else source // HEAD * STRIDES[1] + source % HEAD
    gate = tl.load(gates + token * STRIDES[0] + in_gates, live, 0.0).to(tl.float32)
    up = tl.load(ups + token * STRIDES[2] + source, live, 0.0).to(tl.float32)
    if KIND == "clamped":
        gate = tl.minimum(gate, limit)
        up = tl.minimum(tl.maximum(up, -limit), limit) + 1
    if KIND == "gelu":  # the tanh form, as (1 + tanh(x)) / 2 is sigmoid(2x)
        up *= tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    elif KIND == "relu2":
        gate = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif KIND != "identity":
        up *= tl.sigmoid(gate * sharpness)
    tl.store(out + token * WIDTH + columns, up if KIND == "sigmoid" else gate * up, live)


def activate(gate: Tensor, up: Tensor, activation: Activation, order: Tensor | None) -> Tensor:
    tokens, width = up.shape
    out = up.new_empty(tokens, width)
    launch(
        activate_kernel,
        (tokens, triton.cdiv(width, _BLOCK)),
        gate,
        up,
        order,
        out,
        activation.sharpness,
        activation.limit,
        KIND=activation.kind,
        WIDTH=width,
        HEAD=gate.shape[-1],
        STRIDES=(gate.stride(0), gate.stride(1), up.stride(0)),
        BLOCK=_BLOCK,
    )
    return out
