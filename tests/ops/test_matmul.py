from dataclasses import replace
from itertools import combinations

import pytest
import torch

from batching.layers.weight_buffers import WeightBuffers
from batching.ops.ggml import GRID_TYPES
from batching.ops.matmul import reference, repack
from batching.ops.quantized import QuantizedMatrix, pack, unpack
from batching.ops.triton.launch import intercept_launches
from tests.support.devices import PaddingGPU
from tests.support.direct import relative_error
from tests.support.matrices import TYPES, chooser, file_bits, matrix, of_type

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 6e-3}


def error_of(parts, device, tokens, dtype=torch.float16, calls=1):
    matmul = chooser(["triton"], device, dtype).build(parts)
    x = torch.randn(tokens, parts[0].inputs).to(dtype)
    found, *again = (matmul(x) for _ in range(calls))
    assert all(map(found.equal, again)), "a second call differs"
    return relative_error(found, reference.multiply(x.float(), parts))


@pytest.mark.parametrize("bits", range(1, 9))
def test_fields_are_a_little_endian_bit_stream(bits):
    fields = torch.randint(1 << bits, (64, 3), dtype=torch.uint8)
    words = pack(fields, bits)
    stream = int.from_bytes(words[:, 1].contiguous().numpy().tobytes(), "little")
    assert stream == sum(field << bits * place for place, field in enumerate(fields[:, 1].tolist()))
    assert unpack(words, bits).equal(fields) and unpack(words[:, 1:2], bits).equal(fields[:, 1:2])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 64), (3, 16), (4, 128), (5, 256), (6, 96), (8, 32)])
def test_every_width_with_a_short_last_group(bits, group_size, has_zeros, dtype, tuned_device):
    with tuned_device.torch:
        assert error_of([matrix(64, (bits, group_size, 288, has_zeros))], tuned_device, 2, dtype) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", TYPES)
def test_every_stored_type(name, dtype, tuned_device):
    inputs = 512 if name.endswith(("K", "S", "M")) or name.startswith("TQ") else 192
    with tuned_device.torch:
        assert error_of([of_type(name, 40, inputs)], tuned_device, 3, dtype) < TOLERANCES[dtype]


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_inputs_beyond_the_range_of_fp16(dtype, tokens, tuned_device):
    with tuned_device.torch:
        parts = [of_type("Q4_K", 16, 256), of_type("IQ3_S", 16, 256)]
        x = (torch.randn(tokens, 256) * torch.logspace(8, -12, tokens)[:, None]).to(dtype)
        found = chooser(["triton"], tuned_device, dtype).build(parts)(x)
        assert max(map(relative_error, found, reference.multiply(x.float(), parts))) < 2 * TOLERANCES.get(dtype, 1e-3)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XS", "IQ3_S"])
def test_one_large_block_scale_costs_the_others_no_precision(name, tuned_device):
    with tuned_device.torch:
        part, x = of_type(name, 16, 256, 1e-4), torch.randn(1, 256).half()
        part.blocks.data[0, :2] = torch.tensor([0.05]).half().view(torch.uint8)
        found = chooser(["triton"], tuned_device).build([part])(x)
        assert relative_error(found[:, 1:], reference.multiply(x.float(), [part])[:, 1:]) < 2e-3


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("tokens", [1, 13, 20, 70])
def test_a_mix_with_grid_types_is_one_launch_in_every_shape(tokens, dtype, tuned_device, monkeypatch):
    from batching.ops.triton import matmul as triton_matmul

    offered, launched = [], []
    monkeypatch.setattr(triton_matmul, "tuned", lambda device, key, tiles, run: offered.extend(map(run, tiles)))
    with tuned_device.torch:
        parts = [of_type("IQ2_XS", 72, 256), of_type("Q4_K", 16, 256)]
        matmul, x = chooser(["triton"], tuned_device, dtype).build(parts), torch.randn(tokens, 256).to(dtype)
        with intercept_launches(lambda launch: (launched.append(launch), launch.run())):
            matmul(x)
        expected = reference.multiply(x.float(), parts)
    assert len(launched) == len(offered) > 1 and all(launch.args[0] is x for launch in launched)
    assert max(relative_error(found, expected) for found in offered) < TOLERANCES[dtype]


def test_a_grid_type_is_never_decoded_whole(triton, monkeypatch):
    part, decoded = of_type("IQ2_S", 64, 256), []

    def decode(blocks):
        decoded.append(len(blocks.data))
        return part.blocks.decode(blocks)

    monkeypatch.setattr(QuantizedMatrix, "column_slices", lambda self: [slice(0, 16), slice(16, 32)])
    watched, matmuls = QuantizedMatrix(replace(part.blocks, decode=decode), None), chooser(["triton"], PaddingGPU())
    matmuls.build([watched])
    matmuls.build_experts([[watched, watched]], 4, None)
    assert set(decoded) == {16}, "only the reference decodes, a slice at a time"


@pytest.mark.parametrize(("name", "dtype"), [("Q4_K", torch.bfloat16), ("IQ2_S", torch.float16)])
def test_what_an_old_gpu_cannot_run_goes_to_plain_torch(name, dtype, triton, caplog):
    device = PaddingGPU()
    device.capability = 7, 5
    matmuls = chooser(["triton", "torch"], device, dtype)
    matmuls.build([of_type(name, 16, 256)])
    assert matmuls.used == {"torch": 1} and "compute capability 8.0" in caplog.text


@pytest.mark.parametrize(
    ("name", "scale"), [("FP8", 1e-9), ("MXFP4", 1e-9), ("MXFP4", 1e6), ("Q6_K", 100), ("IQ3_XXS", 5000)]
)
def test_weights_beyond_the_range_of_fp16(name, scale, tuned_device):
    with tuned_device.torch:
        assert error_of([of_type(name, 16, 256, scale)], tuned_device, 1, torch.float32) < 1e-3


@pytest.mark.parametrize("tokens", [1, 20, 70])
def test_one_launch_serves_matrices_whose_runs_differ(tokens, tuned_device):
    with tuned_device.torch:
        first = matrix(160, (8, 32, 32, False), (5, 64, 160, False), (3, 128, 64, False))
        assert error_of([first, of_type("Q4_K", 24, 256)], tuned_device, tokens, calls=1 + (tokens == 1)) < 1e-3


@pytest.mark.parametrize("name", ["Q2_K", "IQ1_M"])
def test_a_matrix_that_is_repacked_in_slices(name, tuned_device, monkeypatch):
    monkeypatch.setattr(repack, "SLICE_WEIGHTS", 32 * 256)
    with tuned_device.torch:
        assert error_of([of_type(name, 72, 256)], tuned_device, 9) < 1e-3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda run: replace(run, group_size=8, scales=run.scales.repeat(2, 1)), "256 rows of 2 bits in groups of 8"),
        (lambda run: replace(run, scales=run.scales + 16), "scales and minimums of more than 4 bits"),
    ],
)
def test_a_matrix_that_a_backend_cannot_run_goes_to_the_next_with_a_warning(change, reason, tuned_device, caplog):
    with tuned_device.torch:
        matmuls = chooser(["triton", "torch"], tuned_device)
        matmuls.build([QuantizedMatrix((change(of_type("Q2_K", 16, 256).runs[0]),), None)])
    assert matmuls.used == {"torch": 1}
    assert "triton's kernels are not used where" in caplog.text and reason in caplog.text


def slab_bytes(tensors):
    return sum(slab.nbytes() for slab in {tensor.untyped_storage() for tensor in tensors})


def held_bits(name, shapes, layers, experts=0):
    """For each weight of a model, with the tables and the slabs' unused tails."""
    parts, kept = [of_type(name, outputs * (experts or 1), inputs) for outputs, inputs in shapes], []
    weights = layers * sum(part.inputs * part.outputs for part in parts)
    buffers = WeightBuffers(torch.device("cpu"), int(weights * file_bits(name)) // 8)
    matmuls = chooser(["triton"], PaddingGPU(), keep=lambda tensor: kept.append(buffers.keep(tensor)) or kept[-1])
    for part in parts * layers:
        matmuls.build_experts([[part]], experts, None) if experts else matmuls.build([part])
    return 8 * slab_bytes(kept) / weights


@pytest.mark.parametrize("name", TYPES)
def test_weights_stay_near_the_size_of_their_file(name, triton):
    limits = dict.fromkeys(["Q4_K", "Q5_K", "Q6_K", "IQ4_XS"], 1.06) | dict.fromkeys(GRID_TYPES, 1.04)
    most = (limits | {"TQ1_0": 1.3}).get(name, 1.15)  # TQ1_0's digits take two bits each
    assert 1 <= held_bits(name, [(112, 1024), (256, 768)], 32) / file_bits(name) <= most


@pytest.mark.parametrize(("name", "shape"), [("MXFP4", (80, 2880)), ("Q5_0", (256, 704)), ("IQ4_XS", (704, 256))])
def test_so_do_experts_whose_sides_are_no_multiple_of_128(name, shape, triton):
    assert 1 <= held_bits(name, [shape], 24, experts=2) / file_bits(name) <= 1.15


def test_so_do_narrow_experts_of_the_smallest_grid_type(triton):
    assert 1 <= held_bits("IQ1_S", [(256, 512)], 96, experts=2) / file_bits("IQ1_S") <= 1.04


def test_slabs_waste_little_of_a_27b_that_mixes_two_types():
    shapes = (16384, 5120), (5120, 6144), (34816, 5120), (5120, 17408)
    bits = [6.5625 if (7 * place) % 11 < 3 else 4.625 for place in range(256)]
    sizes = [int(each * rows * columns) // 8 for each, (rows, columns) in zip(bits, shapes * 64, strict=True)]
    buffers = WeightBuffers(torch.device("meta"), int(sum(sizes) / 1.03))
    kept = [buffers.keep(torch.empty(size, dtype=torch.uint8, device="meta")) for size in sizes]
    assert 1 <= slab_bytes(kept) / sum(sizes) < 1.02


def test_many_mixes_of_types_share_one_kernel(triton):
    def variants(mixes):
        matmuls, found = chooser(["triton"], PaddingGPU()), set()
        built = [matmuls.build([of_type(name, 16, 256) for name in mix]) for mix in mixes]
        with intercept_launches(lambda launch: found.add(launch.variant)):
            for matmul in built:
                matmul(torch.zeros(1, 256).half())
        return len(found)

    assert variants([["Q4_K"], ["Q6_K"], ["Q4_K", "Q6_K"], ["Q6_K", "Q4_K", "Q4_K"]]) == 3
    assert variants(combinations(["Q4_K", "Q5_K", "Q6_K", "IQ4_XS"], 2)) == 1
