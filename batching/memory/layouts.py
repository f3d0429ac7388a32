"""The bytes that each family of kernels holds for a matrix."""

import platform
from math import ceil
from typing import NamedTuple

from batching.memory.forms import Form, RunForm

# Elsewhere torch has no fbgemm, which multiplies float32 activations by 16-bit weights.
_HAS_FBGEMM = platform.machine().lower() in ("x86_64", "amd64")


class Layout(NamedTuple):
    """A layout is what decides a matrix's size, besides its form and shape."""

    family: str  # of kernels: the first that a load tries
    item_bytes: int  # of activations
    on_gpu: bool


def matrix_bytes(form: Form, inputs: int, outputs: int, layout: Layout, is_expert: bool = False) -> int:
    family = layout.family
    if family == "cpu":
        if form.stored_bytes:  # ops/cpu/strips.py
            return int(_padded(outputs, 16) * inputs * form.stored_bytes)
        return _padded(outputs, 32) * _runs_bytes(form, inputs)
    if not form.is_quantized:
        return outputs * inputs * _dense_item_bytes(int(form.stored_bytes), layout)
    if family == "dequantized":
        return outputs * inputs * _dense_item_bytes(2, layout)
    if family == "torch" or not form.runs:
        return outputs * (int(inputs * form.stored_bytes) or _runs_bytes(form, inputs))
    if family == "humming" and not is_expert and _suits_humming(form):
        return _padded(outputs, 256) * _humming_bytes(form.runs[0], inputs)
    return _padded(outputs, 16) * sum(_planes_bytes(run, round(run.share * inputs)) for run in form.runs)


def table_bytes(form: Form, inputs: int, tokens: int, layout: Layout) -> int:
    """Of embeddings, as layers/embeddings.py holds them."""
    if not form.is_quantized:
        return tokens * inputs * _table_item_bytes(form, layout)
    if not form.runs or (layout.family == "cpu" and form.stored_bytes):
        return int(tokens * inputs * form.stored_bytes)
    return tokens * _runs_bytes(form, inputs)


def doubles_as_head(form: Form, layout: Layout) -> bool:
    """Whether a tied head multiplies by the table of embeddings itself."""
    if layout.family == "cpu" and form.stored_bytes:
        return True
    return not form.is_quantized and _table_item_bytes(form, layout) == layout.item_bytes


def _table_item_bytes(form: Form, layout: Layout) -> int:
    return int(form.stored_bytes) if layout.item_bytes == 4 else layout.item_bytes


def _dense_item_bytes(stored_bytes: int, layout: Layout) -> int:
    return 2 if stored_bytes == 2 and _HAS_FBGEMM and not layout.on_gpu else layout.item_bytes


def _padded(count: int, multiple: int) -> int:
    return ceil(count / multiple) * multiple


def _runs_bytes(form: Form, inputs: int) -> int:
    """Of one output, with each tensor of each run as it is."""
    total = 0
    for run in form.runs:
        rows = round(run.share * inputs)
        groups = ceil(rows / run.group_size) if run.group_size else 1
        scales = groups * run.scale_bytes + 2 * ceil(rows / 256) * run.block_scales
        total += rows * run.bits // 8 + scales * (1 + run.minimums) + groups * run.zeros
    return total


def _planes_bytes(run: RunForm, rows: int) -> int:
    """Of one output, in ops/matmul/planes.py."""
    padded_rows = _padded(rows, 128)
    groups = ceil(padded_rows / run.group_size) if run.group_size else 1
    levels = 2 * groups
    if run.block_scales:
        levels = groups // (2 if run.group_size == 16 and run.minimums else 1) + 2 * ceil(rows / 256)
    return padded_rows * run.bits // 8 + levels * (1 + run.zeros + run.minimums)


def _suits_humming(form: Form) -> bool:
    run = form.runs[0]
    return len(form.runs) == 1 and not (run.codebook or run.minimums or run.block_scales or (run.group_size or 0) % 32)


def _humming_bytes(run: RunForm, inputs: int) -> int:
    """Of one output. Its scales have 16 bits, and its zero points are packed as the weights are."""
    rows = _padded(inputs, 128)
    groups = ceil(rows / run.group_size) if run.group_size else 1
    return (rows + groups * run.zeros) * run.bits // 8 + 2 * groups
