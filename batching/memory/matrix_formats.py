"""How a matrix is stored, as far as that decides its size in memory."""

from typing import NamedTuple


class RunFormat(NamedTuple):
    """A RunFormat describes a `Run` of ops/quantized.py: inputs of one bit width and group size."""

    bits: int
    group_size: int | None  # None is one group of all inputs
    scale_bytes: int = 2
    zeros: bool = False
    minimums: bool = False
    block_scales: bool = False  # the scales and minimums are then bytes
    codebook: bool = False
    fp8_scales: bool = False  # which the Triton matmul holds in a byte each
    share: float = 1  # of the matrix's inputs


class MatrixFormat(NamedTuple):
    """A MatrixFormat holds for any shape, so that it also sizes a tensor-parallel rank's part of a matrix."""

    runs: tuple[RunFormat, ...] = ()
    stored_bytes: float = 0  # of one weight, for floats and for ggml's blocks
    trellis_bits: float = 0  # of one weight, for EXL3
    is_quantized: bool = True
    # Humming would need a thousand kernels for an EXL2 model, and other formats grow in its layout or are not exact.
    prefers_humming: bool = False


def float_format(item_bytes: int) -> MatrixFormat:
    return MatrixFormat(stored_bytes=item_bytes, is_quantized=False)


def _k_quant(bits: int, group_size: int, *, minimums: bool = False, codebook: bool = False) -> RunFormat:
    return RunFormat(bits, group_size, scale_bytes=1, minimums=minimums, block_scales=True, codebook=codebook)


# What checkpoint/quant/ggml.py decodes each type to. The grid types are missing, as they always stay in their blocks.
_GGML_RUNS = {
    "Q4_0": RunFormat(4, 32),
    "Q4_1": RunFormat(4, 32, minimums=True),
    "Q5_0": RunFormat(5, 32),
    "Q5_1": RunFormat(5, 32, minimums=True),
    "Q8_0": RunFormat(8, 32),
    "Q2_K": _k_quant(2, 16, minimums=True),
    "Q3_K": _k_quant(3, 16),
    "Q4_K": _k_quant(4, 32, minimums=True),
    "Q5_K": _k_quant(5, 32, minimums=True),
    "Q6_K": _k_quant(6, 16),
    "IQ4_NL": RunFormat(4, 32, codebook=True),
    "IQ4_XS": _k_quant(4, 32, codebook=True),
    "MXFP4": RunFormat(4, 32, codebook=True),
    "NVFP4": RunFormat(4, 16, codebook=True, fp8_scales=True),
    "TQ1_0": RunFormat(2, 256, minimums=True),
    "TQ2_0": RunFormat(2, 256, minimums=True),
}
# By the width that --load-in-4bit or --load-in-8bit asks for.
ROUND_TO_NEAREST_FORMATS = {
    4: MatrixFormat((RunFormat(4, 32, zeros=True),), stored_bytes=19 / 32, prefers_humming=True),
    8: MatrixFormat((RunFormat(8, 32),), stored_bytes=34 / 32, prefers_humming=True),
}


def ggml_format(type_name: str, stored_bytes: float) -> MatrixFormat:
    if type_name in ("F32", "F16", "BF16"):
        return float_format(int(stored_bytes))
    run = _GGML_RUNS.get(type_name)
    return MatrixFormat((run,) if run else (), stored_bytes)
