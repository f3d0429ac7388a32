"""How many bytes a matrix takes in the layout of each matmul backend."""

import platform
from math import ceil
from typing import NamedTuple

from batching.memory.matrix_formats import MatrixFormat, RunFormat

# Elsewhere torch has no fbgemm, which multiplies float32 activations by 16-bit weights.
_HAS_FBGEMM = platform.machine().lower() in ("x86_64", "amd64")
_HALF_BYTES = 2
_BLOCK_ROWS = 256  # that share a block scale
_TRELLIS_BLOCK = 128


class KernelLayout(NamedTuple):
    """A KernelLayout is what decides a matrix's size, besides its format and shape."""

    backend: str  # of matmuls: the first that a load tries
    item_bytes: int  # of activations
    on_gpu: bool


def matrix_bytes(format: MatrixFormat, inputs: int, outputs: int, layout: KernelLayout, is_expert: bool = False) -> int:
    backend = layout.backend
    if format.trellis_bits and backend != "dequantized":
        return _trellis_bytes(format.trellis_bits, inputs, outputs)
    if backend == "cpu":
        if format.stored_bytes:  # ops/cpu/strips.py
            return int(_round_up(outputs, 16) * inputs * format.stored_bytes)
        return _round_up(outputs, 32) * _runs_bytes(format, inputs)
    if not format.is_quantized:
        return outputs * inputs * _dense_item_bytes(int(format.stored_bytes), layout)
    if backend == "dequantized":
        return outputs * inputs * _dense_item_bytes(_HALF_BYTES, layout)
    if backend == "torch" or not format.runs:
        if format.stored_bytes:
            return outputs * int(inputs * format.stored_bytes)
        return outputs * _runs_bytes(format, inputs)
    if backend == "humming" and not is_expert and _suits_humming(format):
        return _round_up(outputs, 256) * _humming_bytes(format.runs[0], inputs)
    output_bytes = sum(_triton_bytes(run, round(run.share * inputs)) for run in format.runs)
    return _round_up(outputs, 16) * output_bytes


def embedding_bytes(format: MatrixFormat, inputs: int, tokens: int, layout: KernelLayout) -> int:
    """Of a table of embeddings, as layers/embeddings.py holds it."""
    if not format.is_quantized:
        return tokens * inputs * _embedding_item_bytes(format, layout)
    if not format.runs or (layout.backend == "cpu" and format.stored_bytes):
        return int(tokens * inputs * format.stored_bytes)
    return tokens * _runs_bytes(format, inputs)


def head_shares_embeddings(format: MatrixFormat, layout: KernelLayout) -> bool:
    """Whether a tied LM head multiplies by the table of embeddings itself, and needs no copy."""
    if layout.backend == "cpu" and format.stored_bytes:
        return True
    return not format.is_quantized and _embedding_item_bytes(format, layout) == layout.item_bytes


def _embedding_item_bytes(format: MatrixFormat, layout: KernelLayout) -> int:
    """With float32 activations, a table stays as it is stored, and a row is converted when it is looked up."""
    return int(format.stored_bytes) if layout.item_bytes == 4 else layout.item_bytes


def _dense_item_bytes(stored_bytes: int, layout: KernelLayout) -> int:
    uses_fbgemm = stored_bytes == _HALF_BYTES and _HAS_FBGEMM and not layout.on_gpu
    return _HALF_BYTES if uses_fbgemm else layout.item_bytes


def _round_up(count: int, multiple: int) -> int:
    return ceil(count / multiple) * multiple


def _group_count(run: RunFormat, rows: int) -> int:
    return ceil(rows / run.group_size) if run.group_size else 1


def _runs_bytes(format: MatrixFormat, inputs: int) -> int:
    """Of one output, with each tensor of each run as it is."""
    total = 0
    for run in format.runs:
        rows = round(run.share * inputs)
        groups = _group_count(run, rows)
        scales_bytes = groups * run.scale_bytes
        if run.block_scales:
            scales_bytes += _HALF_BYTES * ceil(rows / _BLOCK_ROWS)
        total += rows * run.bits // 8 + scales_bytes
        if run.minimums:
            total += scales_bytes
        if run.zeros:
            total += groups
    return total


def _trellis_bytes(bits: float, inputs: int, outputs: int) -> int:
    """Every kernel holds what the file does: both sides in whole blocks, and a scale for each input and output."""
    inputs = _round_up(inputs, _TRELLIS_BLOCK)
    outputs = _round_up(outputs, _TRELLIS_BLOCK)
    return int(inputs * outputs * bits) // 8 + _HALF_BYTES * (inputs + outputs)


def _triton_bytes(run: RunFormat, rows: int) -> int:
    """Of one output, in ops/matmul/planes.py. Zero points and minimums each take as much as the scales."""
    padded_rows = _round_up(rows, 128)
    groups = _group_count(run, padded_rows)
    if run.block_scales:
        groups_per_byte = 2 if run.group_size == 16 and run.minimums else 1
        scales_bytes = groups // groups_per_byte + _HALF_BYTES * ceil(rows / _BLOCK_ROWS)
    else:
        scales_bytes = groups if run.fp8_scales else _HALF_BYTES * groups
    return padded_rows * run.bits // 8 + scales_bytes * (1 + run.zeros + run.minimums)


def _suits_humming(format: MatrixFormat) -> bool:
    run = format.runs[0]
    if len(format.runs) > 1 or run.codebook or run.minimums or run.block_scales:
        return False
    return run.group_size is None or run.group_size % 32 == 0


def _humming_bytes(run: RunFormat, inputs: int) -> int:
    """Of one output. Its scales have 16 bits, and its zero points are packed as the weights are."""
    rows = _round_up(inputs, 128)
    groups = _group_count(run, rows)
    packed_fields = rows + groups if run.zeros else rows
    return packed_fields * run.bits // 8 + _HALF_BYTES * groups
