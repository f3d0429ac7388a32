"""exllamav2's matmuls, for EXL2 and 4-bit GPTQ. Importing it compiles a CUDA extension the first time."""

import math
import weakref
from collections.abc import Sequence

import torch
from exllamav2 import ext
from torch import Tensor

from batching.ops.matmul.base import Matmul, MatmulTarget, concatenate_matmuls, not_gptq_reason
from batching.ops.quantized import QuantizedMatrix, pack

# Up to this many tokens it times its first 200 calls for each shape, which a graph could not capture.
_SELF_TUNED_TOKENS = 4
_TUNING_CALLS = 201
# Past 32 tokens it dequantizes a matrix for cuBLAS, if the matrix fits in this many weights.
_MAX_SCRATCH_WEIGHTS = 256 << 20


class _QMatrix:
    """A _QMatrix is the matmul of one matrix. It owns exllamav2's handle, and the tensors that this points to."""

    def __init__(self, part: QuantizedMatrix, target: MatmulTarget, scratch: Tensor) -> None:
        if part.exl2:
            # No permutation: the input arrives in stored order.
            tensors = {name: tensor for name, tensor in part.exl2.items() if name != "q_invperm"}
        else:
            run = part.runs[0]
            zeros = torch.full_like(run.scales, 8, dtype=torch.uint8) if run.zeros is None else run.zeros
            tensors = {"qweight": run.words, "scales": run.scales.half(), "qzeros": pack(zeros.T - 1, 4).T}
        # It shuffles these in place, adds to them, and keeps raw pointers to all of them and to the scratch.
        self._tensors = {name: target.keep(tensor) for name, tensor in tensors.items()}
        self._scratch = scratch
        self._outputs = part.outputs
        self._handle = ext.make_q_matrix(self._tensors, scratch, max_dq_rows=len(scratch) // part.outputs)
        weakref.finalize(self, ext.ext_c.free_q_matrix, self._handle)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self._outputs)
        ext.ext_c.gemm_half_q_half(x, self._handle, out, False)
        return out


class Exllamav2MatmulBackend:
    """An Exllamav2MatmulBackend hands matrices to exllamav2, and lets them share its scratch memory."""

    def __init__(self, target: MatmulTarget) -> None:
        self._target = target
        self._scratch = torch.empty(0)
        self._tuned_shapes: set[tuple[int, int]] = set()

    def unsupported_reason(self, parts: Sequence[QuantizedMatrix]) -> str | None:
        if self._target.dtype != torch.float16:
            return "the activations are not float16"
        if reason := not_gptq_reason(parts, torch.float16):
            return reason
        for part in parts:
            if part.exl2:
                continue
            run = part.runs[0]
            if run.bits != 4:
                return f"the weights are {run.bits}-bit GPTQ"
            if run.zeros is not None and not run.zeros.all():
                return "a zero point is 0"
        return None

    def build(self, parts: Sequence[QuantizedMatrix]) -> Matmul:
        return concatenate_matmuls([self._build_one(part) for part in parts])

    def _build_one(self, part: QuantizedMatrix) -> _QMatrix:
        self._grow_scratch(part)
        matrix = _QMatrix(part, self._target, self._scratch)
        shape = part.inputs, part.outputs
        if part.exl2 and shape not in self._tuned_shapes:
            self._tuned_shapes.add(shape)
            for tokens in range(1, _SELF_TUNED_TOKENS + 1):
                x = self._scratch.new_ones(tokens, part.inputs)
                for _ in range(_TUNING_CALLS):
                    matrix(x)
        return matrix

    def _grow_scratch(self, part: QuantizedMatrix) -> None:
        weights = math.ceil(part.inputs / 128) * 128 * part.outputs
        is_first = len(self._scratch) == 0
        if is_first or len(self._scratch) < weights <= _MAX_SCRATCH_WEIGHTS:
            self._scratch = part.runs[0].words.new_empty(min(weights, _MAX_SCRATCH_WEIGHTS), dtype=torch.float16)
