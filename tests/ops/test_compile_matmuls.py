"""The matmuls compile for real GPUs, and their loops keep the weights in registers."""

import json
import os
import subprocess
import sys

import pytest

from batching.ops.ggml import GRID_TYPES
from tests.support.files import ROOT

EXPERTS = {f"{name}_kernel" for name in ["route", "sort", "matmul", "matmul_16", "combine"]}
# Between them they take every path of the decoding: planes, qparams, codebooks and FP8.
CASES = "Q2_K+AWQ:1", "Q6_K:16", "FP8:32", "experts/IQ4_XS:1", "experts/NF4:64", "experts/16-bit:1,64:bfloat16"
# And these every path of the grid types and of bf16.
GRIDS_AND_BF16 = "IQ1_M:1", "IQ2_XS:64", "experts/IQ3_S:1:bfloat16", "Q4_K:16:bfloat16", "Q8_0:32:bfloat16"
FEW = "experts/IQ4_XS:1", "experts/16-bit:64:bfloat16"


def resident_warps(kernel):
    """On a multiprocessor of sm_86, sm_89 or sm_120, which have the least shared memory."""
    by_memory = 100 * 1024 // (kernel["shared"] + 1024)
    by_registers = 65536 // (32 * kernel["warps"] * -(-kernel["registers"] // 8) * 8)
    return kernel["warps"] * min(by_memory, by_registers)


def compiled(architecture, *cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_matmuls", str(architecture), *cases]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in kernels:
        assert kernel["shared"] <= 99 * 1024, kernel
        if architecture == 90 and kernel["case"].removeprefix("experts/") in GRID_TYPES:
            # Its tensor cores read the inputs from shared memory, where they are stored once more in a new order.
            assert len(kernel["detours"]) <= 4 and all(each.startswith("STS") for each in kernel["detours"]), kernel
        else:
            assert not kernel["detours"], kernel
        if kernel["name"] == "matmul_16_kernel":
            assert len(kernel["instructions_per_weight"]) == 1, kernel
        if kernel["name"] == "matmul_kernel":
            assert len(kernel["instructions_per_weight"]) == 1 + kernel["case"].count("+"), kernel
            assert not kernel["spilled_bytes"], kernel
            assert kernel["tokens"] > 16 or resident_warps(kernel) >= 12, kernel
            assert max(kernel["instructions_per_weight"]) < (5.5 if kernel["tokens"] == 1 else 6.5), kernel
    return {kernel["name"] for kernel in kernels}


def test_experts_for_one_gpu(triton):
    assert compiled(86, *FEW, "IQ2_XS:16:bfloat16") == EXPERTS


@pytest.mark.parametrize(
    "architecture", [pytest.param(86, marks=pytest.mark.slow), pytest.param(90, marks=pytest.mark.exhaustive)]
)
def test_every_kind_for_both_generations_of_instructions(architecture, triton):
    assert compiled(architecture, *CASES, *GRIDS_AND_BF16) == EXPERTS


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", [80, 89, 120])
def test_the_experts_for_each_gpu(architecture, triton):
    assert compiled(architecture, *FEW) == EXPERTS
