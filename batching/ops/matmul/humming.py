"""humming's matmuls, for matrices of one bit width and group size. It runs only on a GPU, so this stays thin."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from batching.ops.matmul.base import Matmul, MatmulTarget, not_gptq_reason
from batching.ops.quantized import QuantizedMatrix, pack

# Left alone, humming compiles up to 70 kernels for a model. Each of these serves the batches down to the one before.
TUNED_TOKENS = 8, 16, 32, 64, 128, 256, 2048


class HummingMatmulBackend:
    """A HummingMatmulBackend fuses GPTQ-like matrices into one layer of the humming library."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        if reason := not_gptq_reason(parts, self._target.dtype):
            return reason
        layouts_differ = any(part.layout != parts[0].layout for part in parts)
        if layouts_differ or len(parts[0].runs) > 1 or parts[0].exl2:
            return "the weights mix widths or group sizes"
        if self._target.dtype == torch.float32:
            return "the activations are float32"
        run = parts[0].runs[0]
        if run.rows % run.group_size:
            return f"{run.rows} inputs are no whole number of groups of {run.group_size}"
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        dtype = self._target.dtype
        runs = [part.runs[0] for part in parts]
        first = runs[0]
        outputs = sum(part.outputs for part in parts)
        # It stores eight outputs at a time, and zero points are packed along the outputs into whole words.
        multiple = 8 if first.zeros is None else math.lcm(8, 32 // math.gcd(32, first.bits))
        padding = -outputs % multiple

        def padded(rows: list[Tensor]) -> Tensor:
            return torch.cat([*rows, rows[0].new_zeros(padding, rows[0].shape[1])])

        tensors = {
            "weight": padded([run.words.T for run in runs]),
            "weight_scale": padded([run.scales.T.to(dtype) for run in runs]),
        }
        zeros = [run.zeros.T for run in runs if run.zeros is not None]
        if zeros:
            tensors["zero_point"] = pack(padded(zeros), first.bits)
        with self._target.device:
            layer = HummingLayer(
                shape_n=len(tensors["weight"]),
                shape_k=first.rows,
                weight_config={
                    "dtype": f"uint{first.bits}",
                    "group_size": 0 if first.group_size == first.rows else first.group_size,
                    "has_zero_point": bool(zeros),
                },
                torch_dtype=dtype,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
            )
        layer.load_from_tensors(tensors)
        layer.transform()
        for parameter in layer.parameters():
            parameter.data = self._target.keep(parameter.data)
        tuning = _tuning_config(layer.humming_config)
        if padding:
            return lambda x: layer(x, tuning_config=tuning)[:, :outputs].contiguous()
        return lambda x: layer(x, tuning_config=tuning)


def _tuning_config(layer_config: Any) -> str:
    """Ranges of (more than, at most, config), as a string: humming would serialize a list anew in each call."""
    bounds = 0, *TUNED_TOKENS[:-1], 1 << 30
    configs = [get_heuristics_config(layer_config, shape_m=tokens) for tokens in TUNED_TOKENS]
    return json.dumps(list(zip(bounds, bounds[1:], configs, strict=False)))
