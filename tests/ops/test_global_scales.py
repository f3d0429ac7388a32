"""Matrices of ggml's blocks that a global scale multiplies, as NVFP4's are."""

from dataclasses import replace

import pytest
import torch

from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from batching.runtime.device import Device
from tests.support.direct import relative_error
from tests.support.matrices import chooser, of_type


def scaled(name, width, *global_scales):
    """With `width` outputs for each global scale. Returns it, and its weights."""
    plain = of_type(name, width * len(global_scales), 256)
    by_output = torch.tensor(global_scales).repeat_interleave(width)
    return QuantizedMatrix(replace(plain.blocks, global_scales=by_output), None), plain.dequantize() * by_output


def assert_each_has_its_own(matmuls, dtype, most):
    x = torch.randn(3, 256).to(dtype)
    parts, weights = zip(scaled("NVFP4", 24, 0.7), scaled("NVFP4", 16, 0.03), scaled("IQ3_S", 16, 5.0), strict=True)
    found = matmuls.build(parts)(x).split([24, 16, 16], dim=1)
    assert max(relative_error(each, x.float() @ own) for each, own in zip(found, weights, strict=True)) < most

    stack, weights = scaled("NVFP4", 16, 0.011, 3.0, 0.2)
    chosen = torch.tensor([[2], [0], [1]], dtype=torch.int32)
    pieces = [stack.columns(slice(16)), stack.columns(slice(16, None))]
    found = matmuls.build_experts([pieces], 3, None)(x, Routes(chosen, torch.ones(3, 1)))
    expected = (x.float() @ weights).view(3, 3, 16)[range(3), chosen.flatten()]
    assert max(map(relative_error, found, expected)) < most


@pytest.mark.usefixtures("c_kernels")
def test_each_fused_matrix_and_each_expert_has_its_own_in_c():
    assert_each_has_its_own(chooser(["cpu"], Device(), torch.float32, precise=True), torch.float32, 2e-4)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 1e-3), (torch.bfloat16, 6e-3)], ids=str)
def test_and_in_triton(dtype, most, tuned_device):
    with tuned_device.torch:
        assert_each_has_its_own(chooser(["triton"], tuned_device, dtype), dtype, most)


@pytest.mark.parametrize("name", ["NVFP4", "Q4_1", "Q4_K"])
def test_runs_have_it_multiplied_in(name):
    matrix, weights = scaled(name, 8, 0.3, 7.0)
    assert relative_error(matrix.dequantize(), weights) < 1e-6


def test_every_e4m3_scale_is_exact_in_triton(tuned_device):
    with tuned_device.torch:
        matrix = of_type("NVFP4", 32, 64)
        matrix.blocks.data[:, :4] = torch.arange(128, dtype=torch.uint8).view(32, 4)
        assert chooser(["triton"], tuned_device).build([matrix])(torch.eye(64).half()).equal(matrix.dequantize().half())
