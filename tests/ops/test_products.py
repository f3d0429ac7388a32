import pytest
import torch

from batching.ops.products import twin
from batching.ops.products.base import Target
from batching.ops.products.choice import ProductChooser
from batching.ops.quantized import Quantized, Run, pack
from tests.support.direct import relative_error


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


def chooser(families, device, dtype=torch.float16, capability=None):
    def keep(tensor):
        return tensor.to(device.torch, copy=True)

    return ProductChooser(
        families, "auto", Target(device.torch, dtype, device.processors, capability or device.capability, keep)
    )


def error_of(parts, device, tokens, **options):
    product = chooser(["triton"], device, **options).build(parts)
    x = torch.randn(tokens, parts[0].inputs).to(options.get("dtype", torch.float16))
    found = product(x)
    assert torch.equal(found, product(x)), "a second call differs"
    return relative_error(found, twin.multiply(x.float(), parts))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 64), (3, 32), (4, 128), (5, 256), (6, 96), (8, 32)])
def test_every_width_with_a_short_last_group(bits, group_size, has_zeros, tuned_device):
    with tuned_device.torch:
        assert error_of([matrix(64, (bits, group_size, 288, has_zeros))], tuned_device, 2) < 1e-3


@pytest.mark.parametrize(("tokens", "capability"), [(1, (8, 6)), (20, (9, 0)), (70, (12, 0))])
def test_one_launch_serves_matrices_whose_runs_differ(tokens, capability, tuned_device):
    with tuned_device.torch:
        first = matrix(160, (8, 32, 32, False), (5, 64, 160, False), (3, 128, 224, False))
        second = matrix(32, (6, 128, 128, False), (4, 32, 288, True))
        assert error_of([first, second], tuned_device, tokens, capability=capability) < 1e-3


def test_the_layout_for_older_triton_gives_the_same_product(tuned_device, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    with tuned_device.torch:
        assert error_of([matrix(64, (5, 32, 96, True), (4, 64, 192, False))], tuned_device, 3, capability=(8, 9)) < 1e-3


def test_fp32_activations(tuned_device):
    with tuned_device.torch:
        assert error_of([matrix(64, (4, 128, 128, False))], tuned_device, 3, dtype=torch.float32) < 1e-3


def test_a_matrix_that_a_family_cannot_run_goes_to_the_next_with_a_warning(tuned_device, caplog):
    with tuned_device.torch:
        products = chooser(["triton", "torch"], tuned_device)
        products.build([matrix(64, (4, 16, 128, False))])
    assert products.used == {"torch": 1}
    assert "triton's kernels are not used where a matrix has 128 rows of 4 bits in groups of 16" in caplog.text
