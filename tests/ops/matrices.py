"""Random matrices of every stored type, and products to run them on."""

import gguf
import torch

from batching.model.formats import ggml
from batching.ops.ggml import GRID_TYPES
from batching.ops.products.base import Target
from batching.ops.products.choice import ProductChooser
from batching.ops.quantized import FP8, Quantized, Run, pack

TYPES = [*sorted(ggml.PACKED - GRID_TYPES - {"TQ1_0", "TQ2_0", "NVFP4"}), "AWQ", "NF4", "FP8", "FP8 by row"]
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
    return Quantized(tuple(made), None)


def file_bits(name):
    if name in ggml.PACKED:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        return 8 * size / weights
    return {"AWQ": 4 + 20 / 128, "NF4": 4.127}.get(name, 8)


def of_type(name, outputs, inputs, scale=1e-3):
    """ggml's types are decoded from random bytes. All floats are then drawn anew, near `scale`."""
    if name in ggml.PACKED:
        rows = torch.randint(256, (outputs, int(inputs * file_bits(name)) // 8), dtype=torch.uint8)
        run = ggml.decode(name, rows, inputs, rows.device).runs[0]
    elif name == "AWQ":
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
    return Quantized((run,), None)


def chooser(families, device, dtype=torch.float16, keep=None):
    keep = keep or (lambda tensor: tensor.to(device.torch, copy=True, memory_format=torch.contiguous_format))
    return ProductChooser(families, "auto", Target(device.torch, dtype, device.processors, device.capability, keep))
