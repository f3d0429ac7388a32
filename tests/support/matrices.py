"""Random matrices of every stored type, and matmuls to run them on."""

import math

import torch

from batching.checkpoint.quant import ggml
from batching.ops.ggml import block_size
from batching.ops.matmul.base import MatmulTarget
from batching.ops.matmul.choice import MatmulChooser
from batching.ops.quantized import FP8, QuantizedMatrix, Run, pack
from batching.ops.trellis import Codebook
from batching.report.matrices import random_trellis

TYPES = [*sorted(ggml.QUANTIZED_TYPES), "AWQ", "NF4", "FP8", "FP8 by row"]
# Where a block's fp16 factors start, for the types that do not have just one, in front.
_FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
_FACTORS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
_NF4 = tuple(torch.special.ndtri(torch.linspace(0.03, 0.97, 16)).div(1.881).tolist())  # spaced much as NF4 is


def matrix(outputs, *runs):
    """Each run is bits, group size, rows and whether it has zero points."""
    made = []
    for bits, group_size, rows, has_zeros in runs:
        groups, fields = -(-rows // group_size), torch.randint(1 << bits, (rows, outputs))
        zeros = torch.randint(1 << bits, (groups, outputs), dtype=torch.uint8) if has_zeros else None
        made.append(
            Run(bits, group_size, pack(fields, bits), (torch.rand(groups, outputs) / (1 << bits)).half(), zeros)
        )
    return QuantizedMatrix(tuple(made), None)


def file_bits(name):
    if name in ggml.QUANTIZED_TYPES:
        weights, size = block_size(name)
        return 8 * size / weights
    return {"AWQ": 4 + 20 / 128, "NF4": 4.127}.get(name, 8)


def random_blocks(name, count, scale):
    """[count, bytes] of a ggml type: random bytes, whose floats are drawn anew, near `scale`."""
    blocks = torch.randint(256, (count, block_size(name)[1]), dtype=torch.uint8)

    def factors():
        return (torch.randn(count, 1) * scale).half().view(torch.uint8)

    if name == "MXFP4":
        blocks[:, 0] = 125 + round(math.log2(scale)) + blocks[:, 0] % 4
    elif name == "NVFP4":  # E4M3 holds nothing much below 1 / 64
        blocks[:, :4] = (torch.rand(count, 4) * max(scale, 1 / 16)).to(torch.float8_e4m3fn).view(torch.uint8)
    elif name == "IQ1_M":  # its factor lies in the top nibbles of the last four words
        factor = factors()
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | torch.stack([factor << 4, factor & 240], dim=2).flatten(1)
    else:
        for start in _FACTORS.get(name, (0,)):
            blocks[:, start : start + 2] = factors()
    return blocks


def of_type(name, outputs, inputs, scale=1e-3):
    """A random matrix whose floats are near `scale`. One of ggml's types has `blocks`, as from a GGUF file."""
    if name in ggml.QUANTIZED_TYPES:
        count, rest = divmod(inputs, block_size(name)[0])
        assert not rest, f"{inputs} inputs are no whole number of {name}'s blocks"
        rows = random_blocks(name, outputs * count, scale).view(outputs, -1)
        return ggml.decode(name, rows, inputs, rows.device)
    if name.startswith("EXL3"):  # such as EXL3_MUL1_3.5
        codebook, _, bits = name.removeprefix("EXL3_").rpartition("_")
        return QuantizedMatrix(random_trellis(Codebook[codebook], float(bits), outputs, inputs), None)
    if name == "AWQ":
        run = matrix(outputs, (4, 128, inputs, True)).runs[0]
    elif name == "NF4":
        run = Run(
            4, 64, pack(torch.randint(16, (inputs, outputs)), 4), torch.ones(inputs // 64, outputs), codebook=_NF4
        )
    else:
        fields, size = torch.randint(256, (inputs, outputs)), 128 if name == "FP8" else inputs
        words = pack(fields.where(fields % 128 != 127, 0), 8)  # no NaN
        run = Run(8, size, words, torch.ones(-(-inputs // size), outputs), codebook=FP8)
    run = run.map(lambda each: (torch.randn(each.shape) * scale).to(each.dtype) if each.is_floating_point() else each)
    return QuantizedMatrix((run,), None)


def chooser(backends, device, dtype=torch.float16, keep=None, precise=False):
    keep = keep or (lambda tensor: tensor.to(device.torch, copy=True, memory_format=torch.contiguous_format))
    target = MatmulTarget(device.torch, dtype, device.processors, device.capability, keep, precise)
    return MatmulChooser(backends, "auto", target)
