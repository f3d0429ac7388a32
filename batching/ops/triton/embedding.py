"""The Triton kernels that read and dequantize embeddings. ops/reference/embedding.py says what they do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batching.ops.quantized import BLOCK_ROWS, codebook_tensor
from batching.ops.reference.embedding import HostEmbeddingTable, RowLayout
from batching.ops.triton.jit import jit
from batching.ops.triton.launch import launch

_BLOCK = 512
_BLOCK_ROWS = tl.constexpr(BLOCK_ROWS)


@jit
def look_up_kernel(table: tl.tensor, rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(table + tl.load(rows + token).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, words, columns < WIDTH)


def look_up(table: HostEmbeddingTable, rows: Tensor) -> Tensor:
    width = table.words.shape[1]
    out = rows.new_empty(len(rows), width, dtype=torch.int32)
    launch(look_up_kernel, (len(rows), triton.cdiv(width, _BLOCK)), table.words, rows, out, WIDTH=width, BLOCK=_BLOCK)
    return out


@jit
def _read(part: tl.tensor, index: tl.tensor, ROW_BITS: tl.constexpr) -> tl.tensor:
    """From one part of this program's row."""
    return tl.load(
        part + tl.program_id(0).to(tl.int64) * (ROW_BITS // part.dtype.element_ty.primitive_bitwidth) + index
    )


@jit
def _qparam(
    per_group: tl.tensor, per_block: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr, ROW_BITS: tl.constexpr
) -> tl.tensor:
    """Each column's scale or minimum."""
    qparam = _read(per_group, columns // GROUP, ROW_BITS).to(tl.float32)
    if per_block is not None:
        qparam *= _read(per_block, columns // _BLOCK_ROWS, ROW_BITS).to(tl.float32)
    return qparam


@jit
def dequantize_rows_kernel(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    minimums: tl.tensor,
    block_scales: tl.tensor,
    block_minimums: tl.tensor,
    codebook: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROW_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wanted = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.minimum(wanted, WIDTH - 1)
    first_bit = columns * BITS
    stream = _read(words, first_bit // 32, ROW_BITS).to(tl.int64) & 0xFFFFFFFF
    if 32 % BITS != 0:  # a field may end in the next word
        stream |= _read(words, (first_bit + BITS - 1) // 32, ROW_BITS).to(tl.int64) << 32
    fields = (stream >> (first_bit % 32)).to(tl.int32) & ((1 << BITS) - 1)
    if codebook is not None:
        values = tl.load(codebook + fields)
    elif minimums is not None:
        values = fields.to(tl.float32)
    elif zeros is not None:
        values = (fields - _read(zeros, columns // GROUP, ROW_BITS).to(tl.int32)).to(tl.float32)
    else:
        values = (fields - (1 << (BITS - 1))).to(tl.float32)
    values *= _qparam(scales, block_scales, columns, GROUP, ROW_BITS)
    if minimums is not None:
        values -= _qparam(minimums, block_minimums, columns, GROUP, ROW_BITS)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + wanted, values * scale, wanted < WIDTH)


def dequantize_rows(rows: Tensor, layout: RowLayout, scale: float, dtype: torch.dtype) -> Tensor:
    run = layout.as_run(rows)
    hidden = run.rows
    out = rows.new_empty(len(rows), hidden, dtype=dtype)
    launch(
        dequantize_rows_kernel,
        (len(rows), triton.cdiv(hidden, _BLOCK)),
        run.words,
        run.scales,
        run.zeros,
        run.minimums,
        run.block_scales,
        run.block_minimums,
        codebook_tensor(run.codebook, rows.device) if run.codebook else None,
        out,
        float(scale),
        WIDTH=hidden,
        BITS=run.bits,
        GROUP=run.group_size,
        ROW_BITS=32 * rows.shape[1],
        BLOCK=_BLOCK,
    )
    return out
