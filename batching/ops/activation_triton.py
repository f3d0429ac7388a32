import triton
import triton.language as tl
from torch import Tensor

from batching.ops.jit import jit
from batching.ops.launch import launch

_BLOCK = 1024


@jit
def activate_kernel(
    gate_up: tl.tensor, order: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    source = gate_up + token * 2 * WIDTH + (columns if order is None else tl.load(order + columns, live, 0))
    gate, up = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, live)


def activate(gate_up: Tensor, order: Tensor | None) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    launch(activate_kernel, (tokens, triton.cdiv(width, _BLOCK)), gate_up, order, out, WIDTH=width, BLOCK=_BLOCK)
    return out
