from dataclasses import replace

import pytest
import torch

from batching.ops.products import planes, twin
from batching.ops.quantized import Quantized, pack, unpack
from tests.ops.matrices import TYPES, chooser, matrix, of_type
from tests.support.direct import relative_error


def error_of(parts, device, tokens, dtype=torch.float16, calls=1):
    product = chooser(["triton"], device, dtype).build(parts)
    x = torch.randn(tokens, parts[0].inputs).to(dtype)
    found, *again = (product(x) for _ in range(calls))
    assert all(map(found.equal, again)), "a second call differs"
    return relative_error(found, twin.multiply(x.float(), parts))


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_are_a_little_endian_bit_stream(bits):
    fields = torch.randint(1 << bits, (64, 3), dtype=torch.uint8)
    words = pack(fields, bits)
    stream = int.from_bytes(words[:, 1].contiguous().numpy().tobytes(), "little")
    assert stream == sum(field << bits * place for place, field in enumerate(fields[:, 1].tolist()))
    assert unpack(words, bits).equal(fields) and unpack(words[:, 1:2], bits).equal(fields[:, 1:2])


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 64), (3, 16), (4, 128), (5, 256), (6, 96), (8, 32)])
def test_every_width_with_a_short_last_group(bits, group_size, has_zeros, tuned_device):
    with tuned_device.torch:
        assert error_of([matrix(64, (bits, group_size, 288, has_zeros))], tuned_device, 2) < 1e-3


@pytest.mark.parametrize("name", TYPES)
def test_every_stored_type(name, tuned_device):
    with tuned_device.torch:
        assert error_of([of_type(name, 40, 512 if name.endswith(("K", "XS")) else 192)], tuned_device, 3) < 1e-3


@pytest.mark.parametrize(("name", "scale"), [("FP8", 1e-9), ("MXFP4", 1e-9), ("MXFP4", 1e6), ("Q6_K", 100)])
def test_weights_beyond_the_range_of_fp16(name, scale, tuned_device):
    with tuned_device.torch:
        assert error_of([of_type(name, 16, 256, scale)], tuned_device, 1, torch.float32) < 1e-3


@pytest.mark.parametrize("tokens", [1, 20, 70])
def test_one_launch_serves_matrices_whose_runs_differ(tokens, tuned_device):
    with tuned_device.torch:
        first = matrix(160, (8, 32, 32, False), (5, 64, 160, False), (3, 128, 64, False))
        assert error_of([first, of_type("Q4_K", 24, 256)], tuned_device, tokens, calls=1 + (tokens == 1)) < 1e-3


def test_a_matrix_that_is_repacked_in_slices(tuned_device, monkeypatch):
    monkeypatch.setattr(planes, "_SLICE_WEIGHTS", 32 * 256)
    with tuned_device.torch:
        assert error_of([of_type("Q2_K", 72, 256)], tuned_device, 9) < 1e-3


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        (lambda run: replace(run, group_size=8, scales=run.scales.repeat(2, 1)), "256 rows of 2 bits in groups of 8"),
        (lambda run: replace(run, scales=run.scales + 16), "scales and minimums of more than 4 bits"),
    ],
)
def test_a_matrix_that_a_family_cannot_run_goes_to_the_next_with_a_warning(change, objection, tuned_device, caplog):
    with tuned_device.torch:
        products = chooser(["triton", "torch"], tuned_device)
        products.build([Quantized((change(of_type("Q2_K", 16, 256).runs[0]),), None)])
    assert products.used == {"torch": 1}
    assert "triton's kernels are not used where" in caplog.text and objection in caplog.text
