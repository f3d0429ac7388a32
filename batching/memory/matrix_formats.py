"""How a matrix is stored, as far as that decides its size."""

from typing import NamedTuple


class RunForm(NamedTuple):
    """This describes a `Run` of ops/quantized.py: inputs of one width and group size."""

    bits: int
    group_size: int | None  # None is one group of all inputs
    scale_bytes: int = 2
    zeros: bool = False
    minimums: bool = False
    block_scales: bool = False  # the scales and minimums are then bytes
    codebook: bool = False
    share: float = 1  # of the matrix's inputs


class Form(NamedTuple):
    """A form holds for any shape, so that it also sizes a tensor-parallel rank's part of a matrix."""

    runs: tuple[RunForm, ...] = ()
    stored_bytes: float = 0  # of one weight, for floats and for ggml's blocks
    is_quantized: bool = True
    # It would need a thousand kernels for an EXL2 model, and other formats grow in its layout or have no exact form.
    prefers_humming: bool = False


def floats(item_bytes: int) -> Form:
    return Form(stored_bytes=item_bytes, is_quantized=False)


def _k_quant(bits: int, group_size: int, *, minimums: bool = False, codebook: bool = False) -> RunForm:
    return RunForm(bits, group_size, 1, minimums=minimums, block_scales=True, codebook=codebook)


# What checkpoint/quant/ggml.py decodes each type to. The grid types are missing, as they always stay in their blocks.
_GGML_RUNS = {
    "Q4_0": RunForm(4, 32),
    "Q4_1": RunForm(4, 32, minimums=True),
    "Q5_0": RunForm(5, 32),
    "Q5_1": RunForm(5, 32, minimums=True),
    "Q8_0": RunForm(8, 32),
    "Q2_K": _k_quant(2, 16, minimums=True),
    "Q3_K": _k_quant(3, 16),
    "Q4_K": _k_quant(4, 32, minimums=True),
    "Q5_K": _k_quant(5, 32, minimums=True),
    "Q6_K": _k_quant(6, 16),
    "IQ4_NL": RunForm(4, 32, codebook=True),
    "IQ4_XS": _k_quant(4, 32, codebook=True),
    "MXFP4": RunForm(4, 32, codebook=True),
    "NVFP4": RunForm(4, 16, codebook=True),
    "TQ1_0": RunForm(2, 256, minimums=True),
    "TQ2_0": RunForm(2, 256, minimums=True),
}
# By the width that --load-in-4bit or --load-in-8bit asks for.
ROUNDED = {
    4: Form((RunForm(4, 32, zeros=True),), 19 / 32, prefers_humming=True),
    8: Form((RunForm(8, 32),), 34 / 32, prefers_humming=True),
}


def ggml_form(type_name: str, stored_bytes: float) -> Form:
    if type_name in ("F32", "F16", "BF16"):
        return floats(int(stored_bytes))
    run = _GGML_RUNS.get(type_name)
    return Form((run,) if run else (), stored_bytes)
