import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.jit import jit
from batching.ops.launch import launch
from batching.ops.lookup import HostTable

_BLOCK = 512


@jit
def look_up_kernel(table: tl.tensor, rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(table + tl.load(rows + token).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, words, columns < WIDTH)


def look_up(table: HostTable, rows: Tensor) -> Tensor:
    width = table.words.shape[1]
    out = rows.new_empty(len(rows), width, dtype=torch.int32)
    launch(look_up_kernel, (len(rows), triton.cdiv(width, _BLOCK)), table.words, rows, out, WIDTH=width, BLOCK=_BLOCK)
    return out
