"""A random matrix of every quantized type, with the weights that it stands for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import torch
from torch import Tensor

from batching.checkpoint.quant import ggml
from batching.ops.ggml import block_size
from batching.ops.quantized import E2M1, FP8, Matrix, QuantizedMatrix, Run, pack
from batching.ops.trellis import BLOCK, TILE, Codebook, Trellis

# From outputs, inputs and a device, to a matrix there and its [outputs, inputs] float32 weights on the host.
MatrixFactory = Callable[[int, int, torch.device], tuple[Matrix, Tensor]]

_DRAWN_BLOCKS = 8192
_GLOBAL_SCALE = 0.037
_NORMAL_QUANTILES = tuple(torch.special.ndtri(torch.linspace(0.03, 0.97, 16)).div(1.88).tolist())  # much as NF4's


def _ggml(type_name: str, outputs: int, inputs: int, device: torch.device) -> tuple[Matrix, Tensor]:
    """The gguf package decodes the reference, so it shares no code with the kernels."""
    block_weights, block_bytes = block_size(type_name)
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(_DRAWN_BLOCKS, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        weights = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[type_name])
    # Random bytes make scales of any size. Blocks of like size all count in the result.
    peaks = np.abs(weights).max(axis=1)
    usable = np.flatnonzero((peaks > 0.1) & (peaks < 4))
    chosen = rng.choice(usable, (outputs, inputs // block_weights))
    rows = torch.from_numpy(blocks[chosen]).flatten(1)
    return ggml.decode(type_name, rows, inputs, device), torch.from_numpy(weights[chosen]).flatten(1)


def _nvfp4(outputs: int, inputs: int, device: torch.device) -> tuple[Matrix, Tensor]:
    """With a global scale, which is no power of two."""
    matrix, weights = _ggml("NVFP4", outputs, inputs, device)
    assert isinstance(matrix, QuantizedMatrix) and matrix.blocks
    blocks = replace(matrix.blocks, global_scales=torch.full((outputs,), _GLOBAL_SCALE, device=device))
    return QuantizedMatrix(blocks, None), weights * _GLOBAL_SCALE


def random_trellis(codebook: Codebook, bits: float, outputs: int, inputs: int) -> Trellis:
    """Any bits are a valid one."""
    stored_outputs = outputs + -outputs % BLOCK
    stored_inputs = inputs + -inputs % BLOCK
    shape = stored_outputs // TILE, stored_inputs // TILE, int(TILE * bits)
    tiles = torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16)
    input_scales = (torch.randn(stored_inputs) / 50).half()
    return Trellis(tiles, input_scales, torch.randn(stored_outputs).half(), codebook, inputs, (range(outputs),))


def _exl3(codebook: Codebook, bits: float, outputs: int, inputs: int, device: torch.device) -> tuple[Matrix, Tensor]:
    trellis = random_trellis(codebook, bits, outputs, inputs)
    return QuantizedMatrix(trellis.map(lambda tensor: tensor.to(device)), None), trellis.dequantize().T


def _grouped(
    bit_widths: tuple[int, ...],
    group_size: int,
    outputs: int,
    inputs: int,
    device: torch.device,
    zero_points: bool = False,
    codebook: tuple[float, ...] | None = None,
) -> tuple[Matrix, Tensor]:
    """A run for each bit width. All but the last have one group of inputs."""
    runs = []
    weights = []
    lengths = [group_size] * (len(bit_widths) - 1)
    lengths.append(inputs - sum(lengths))
    for bits, rows in zip(bit_widths, lengths, strict=True):
        group_shape = rows // group_size, outputs
        fields = torch.randint(1 << bits, (rows, outputs))
        zeros = torch.randint(1 << bits, group_shape, dtype=torch.uint8) if zero_points else None
        if codebook == FP8:
            fields[fields % 128 == 127] = 0  # its NaNs
        if codebook:
            values = torch.tensor(codebook)[fields]
        elif zeros is None:
            values = fields - (1 << (bits - 1))
        else:
            values = fields - zeros.repeat_interleave(group_size, 0)
        # Exact in bf16 too, in which humming holds the scales of a bf16 model.
        scales = ((torch.rand(group_shape) + 0.5) / values.abs().max()).bfloat16().half()
        run = Run(bits, group_size, pack(fields, bits), scales, zeros, codebook=codebook)
        runs.append(run.map(lambda tensor: tensor.to(device)))
        weights.append(values * scales.float().repeat_interleave(group_size, 0))
    return QuantizedMatrix(tuple(runs), None), torch.cat(weights).T


def dense(outputs: int, inputs: int, device: torch.device) -> tuple[Matrix, Tensor]:
    weights = (torch.randn(outputs, inputs) / 4).bfloat16()
    return weights, weights.float()


# Those that humming runs too.
INTEGERS: dict[str, MatrixFactory] = {
    "GPTQ of 4 bits": partial(_grouped, (4,), 128),
    "AWQ": partial(_grouped, (4,), 128, zero_points=True),
    "GPTQ of 8 bits": partial(_grouped, (8,), 32),
    "GPTQ of 3 bits": partial(_grouped, (3,), 64, zero_points=True),
    "GPTQ of 2 bits": partial(_grouped, (2,), 32, zero_points=True),
}
_COMMON_GGML = "Q4_K", "Q6_K", "Q8_0", "Q5_K", "IQ4_XS", "MXFP4"
# The most used come first, in case time runs out.
TYPES: dict[str, MatrixFactory] = {
    **{name: partial(_ggml, name) for name in _COMMON_GGML},
    **INTEGERS,
    "EXL2 of 8, 6 and 5 bits": partial(_grouped, (8, 6, 5), 32),
    "EXL2 of 4, 3 and 2 bits": partial(_grouped, (4, 3, 2), 64),
    "FP8": partial(_grouped, (8,), 128, codebook=FP8),
    "NVFP4 with a global scale": _nvfp4,
    # Between them they have each codebook, and each way of loading a step's words.
    "EXL3 of 4 bits": partial(_exl3, Codebook.MCG, 4),
    "EXL3 of 3.5 bits": partial(_exl3, Codebook.MUL1, 3.5),
    "EXL3 of 5 bits": partial(_exl3, Codebook.THREE_INST, 5),
    "NF4": partial(_grouped, (4,), 64, codebook=_NORMAL_QUANTILES),
    "MXFP4 in safetensors": partial(_grouped, (4,), 32, codebook=E2M1),
    **{name: partial(_ggml, name) for name in sorted(ggml.QUANTIZED_TYPES.difference(_COMMON_GGML))},
}
