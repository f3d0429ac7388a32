from dataclasses import replace
from itertools import combinations

import pytest
import torch

from batching.model.buffers import WeightBuffers
from batching.ops.ggml import GRID_TYPES
from batching.ops.launch import diverted
from batching.ops.products import planes, twin
from batching.ops.quantized import Quantized, pack, unpack
from tests.ops import matrices
from tests.ops.matrices import chooser, file_bits, matrix, of_type
from tests.support.devices import PaddingCard
from tests.support.direct import relative_error

TYPES = [name for name in matrices.TYPES if name not in {*GRID_TYPES, "TQ1_0", "TQ2_0", "NVFP4"}]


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
        assert (
            error_of(
                [of_type(name, 40, 512 if name.endswith(("K", "S", "M")) or "TQ" in name else 192)], tuned_device, 3
            )
            < 1e-3
        )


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


def slab_bytes(tensors):
    return sum(slab.nbytes() for slab in {tensor.untyped_storage() for tensor in tensors})


def held_bits(name, shapes, layers, experts=0):
    """For each weight of a model, with the tables and the slabs' unused tails."""
    parts, kept = [of_type(name, outputs * (experts or 1), inputs) for outputs, inputs in shapes], []
    weights = layers * sum(part.inputs * part.outputs for part in parts)
    buffers = WeightBuffers(torch.device("cpu"), int(weights * file_bits(name)) // 8)
    products = chooser(["triton"], PaddingCard(), keep=lambda tensor: kept.append(buffers.keep(tensor)) or kept[-1])
    for part in parts * layers:
        products.build_experts([[part]], experts, None) if experts else products.build([part])
    return 8 * slab_bytes(kept) / weights


@pytest.mark.parametrize("name", TYPES)
def test_weights_stay_near_the_size_of_their_file(name, triton):
    most = 1.06 if name in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS") else 1.15
    assert 1 <= held_bits(name, [(112, 1024), (256, 768)], 32) / file_bits(name) <= most


@pytest.mark.parametrize(("name", "shape"), [("MXFP4", (80, 2880)), ("Q5_0", (256, 704)), ("IQ4_XS", (704, 256))])
def test_so_do_experts_whose_sides_are_no_multiple_of_128(name, shape, triton):
    assert 1 <= held_bits(name, [shape], 24, experts=2) / file_bits(name) <= 1.15


def test_slabs_waste_little_of_a_27b_that_mixes_two_types():
    shapes = (16384, 5120), (5120, 6144), (34816, 5120), (5120, 17408)
    bits = [6.5625 if (7 * place) % 11 < 3 else 4.625 for place in range(256)]
    sizes = [int(each * rows * columns) // 8 for each, (rows, columns) in zip(bits, shapes * 64, strict=True)]
    buffers = WeightBuffers(torch.device("meta"), int(sum(sizes) / 1.03))
    kept = [buffers.keep(torch.empty(size, dtype=torch.uint8, device="meta")) for size in sizes]
    assert 1 <= slab_bytes(kept) / sum(sizes) < 1.02


def test_many_mixes_of_types_share_one_kernel(triton):
    def variants(mixes):
        products, found = chooser(["triton"], PaddingCard()), set()
        built = [products.build([of_type(name, 16, 256) for name in mix]) for mix in mixes]
        with diverted(lambda launch: found.add(launch.variant)):
            for product in built:
                product(torch.zeros(1, 256).half())
        return len(found)

    assert variants([["Q4_K"], ["Q6_K"], ["Q4_K", "Q6_K"], ["Q6_K", "Q4_K", "Q4_K"]]) == 3
    assert variants(combinations(["Q4_K", "Q5_K", "Q6_K", "IQ4_XS"], 2)) == 1
