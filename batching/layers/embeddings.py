"""A table of embeddings, packed as its file has it, on the device or in the host's memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.errors import ModelError
from batching.ops.cpu.matmul import CpuEmbeddingTable
from batching.ops.ggml import GRID_TYPES
from batching.ops.kernels import Kernels
from batching.ops.quantized import GgmlBlocks, Matrix
from batching.ops.reference.embedding import HostEmbeddingTable, RowLayout, pack_rows


@dataclass(frozen=True, slots=True)
class Embeddings:
    """Embeddings look up the tokens' rows in a packed table, and dequantize only those."""

    table: Tensor | HostEmbeddingTable | CpuEmbeddingTable  # a token's row holds all that is needed to dequantize it
    dequantize: Callable[[Tensor], Tensor]
    gain: float
    dtype: torch.dtype

    def __call__(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        if isinstance(self.table, CpuEmbeddingTable):
            rows = self.table.rows(tokens)
        elif isinstance(self.table, HostEmbeddingTable):
            rows = kernels.look_up(self.table, tokens)
        else:
            rows = self.table.index_select(0, tokens)
        if isinstance(self.dequantize, RowLayout):
            return kernels.dequantize_rows(rows, self.dequantize, self.gain, self.dtype)
        x = self.dequantize(rows)
        if self.gain != 1:
            x = x.float() * self.gain
        return x.to(self.dtype).contiguous()


def as_rows(matrix: Matrix) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The table as [tokens, n] int32, and the function that dequantizes some of those rows."""
    if isinstance(matrix, Tensor):
        dtype = matrix.dtype
        return matrix.contiguous().view(torch.int32), lambda rows: rows.view(dtype)
    if matrix.blocks and matrix.blocks.type_name in GRID_TYPES:
        return _blocks_as_rows(matrix.blocks)
    if len(matrix.runs) > 1 or matrix.order is not None:
        raise ModelError("Its embeddings are quantized with mixed widths or in another order, which is not supported.")
    return pack_rows(matrix.runs[0])


def _blocks_as_rows(blocks: GgmlBlocks) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    row_bytes = blocks.data.shape[1]
    empty = replace(blocks, data=torch.empty(0))  # so that the closure does not keep the whole table alive

    def dequantize(rows: Tensor) -> Tensor:
        chosen = replace(empty, data=rows.view(torch.uint8)[:, :row_bytes])
        return chosen.decode(chosen).dequantize().T

    whole_words = F.pad(blocks.data, (0, -row_bytes % 4))
    return whole_words.view(torch.int32), dequantize
