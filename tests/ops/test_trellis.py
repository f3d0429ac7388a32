"""EXL3: the reference against what exllamav3 decoded, and the C and Triton matmuls against the reference."""

import json
import os
import subprocess
import sys
import zlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from batching.checkpoint.quant import exl3
from batching.ops.expert_records import RecordWriter
from batching.ops.matmul import reference
from batching.ops.matmul.base import ExpertWeights, MatmulTarget
from batching.ops.matmul.choice import MatmulChooser
from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from batching.ops.trellis import WIDTHS, Codebook
from batching.runtime.device import Device
from tests.support.direct import relative_error
from tests.support.files import MODELS, ROOT
from tests.support.matrices import chooser, of_type

RECORDED = load_file(MODELS / "formats" / "exl3-kinds.safetensors")
RECORDED_KINDS = sorted(name.removesuffix(".y") for name in RECORDED if name.endswith(".y"))
KINDS = [f"EXL3_{codebook.name}_{bits}" for codebook in Codebook for bits in WIDTHS]
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 0.015, torch.float32: 1.5e-3}  # the interpreter truncates to bf16


def recorded_matrix(kind):
    tensors = {name.removeprefix(f"{kind}."): each for name, each in RECORDED.items() if name.startswith(f"{kind}.")}
    tensors["trellis"] = RECORDED["words"][..., : int(16 * float(kind.split()[1]))]
    return exl3.decode(tensors, 128, {})


@pytest.mark.parametrize("kind", RECORDED_KINDS)
def test_the_reference_has_exllamav3s_values_to_the_bit(kind):
    matrix = recorded_matrix(kind)
    assert zlib.crc32(matrix.trellis.values().contiguous().numpy().tobytes()) == RECORDED[f"{kind}.crc32"]
    assert relative_error(RECORDED["x"] @ matrix.dequantize(), RECORDED[f"{kind}.y"]) < 1e-3  # it rounds to fp16


def test_any_outputs_and_whole_blocks_of_inputs_can_be_selected():
    matrix = of_type("EXL3_MUL1_3", 500, 256)
    weights = matrix.dequantize()
    chosen = torch.cat([torch.arange(400, 450), torch.arange(100, 130)])
    selected = matrix.columns(chosen)
    assert len(selected.trellis.output_scales) == 3 * 128
    torch.testing.assert_close(selected.dequantize(slice(40, 60)), weights[:, chosen[40:60]])
    torch.testing.assert_close(matrix.trellis.rows(128, 256).dequantize(), weights[128:])


def mixed_parts():
    """Padded on both sides, of unlike kinds, and one with outputs out of order."""
    selected = of_type("EXL3_MCG_2", 256, 320).columns(torch.cat([torch.arange(200, 210), torch.arange(3, 9)]))
    return [of_type("EXL3_MUL1_2.5", 136, 320), selected]


def experts_error(matmuls, dtype, chosen, has_row_per_slot=False):
    """Of three experts of unlike widths, with two projections and a bias."""
    projections = [[of_type(f"EXL3_MUL1_{bits}", 48, 96) for bits in (2, 1, 2)] for _ in range(2)]
    bias = (torch.randn(3, 96) / 8).to(dtype)
    routes = Routes(chosen.int(), torch.ones(chosen.shape))
    x = torch.randn(chosen.numel() if has_row_per_slot else len(chosen), 96).to(dtype)
    found = matmuls.build_experts(projections, 3, bias)(x, routes)
    expected = reference.expert_matmul(ExpertWeights(projections, 3, bias.float()))(x.float(), routes)
    live = chosen.flatten() >= 0
    return max(map(relative_error, found[live], expected[live]))


# C


@pytest.mark.usefixtures("c_kernels")
def test_c_decodes_every_kind_and_no_batch_changes_a_bit():
    for kind in KINDS:
        parts, x = [of_type(kind, 128, 256)], torch.randn(71, 256)
        matmul = chooser(["cpu"], Device(), torch.float32).build(parts)
        found = matmul(x)
        assert max(map(relative_error, found, reference.multiply(x, parts))) < 6e-4, kind
        assert all(matmul(x[:count]).equal(found[:count]) for count in (1, 2, 5)), kind


@pytest.mark.usefixtures("c_kernels")
def test_c_fuses_parts_of_any_format():
    parts, x = [*mixed_parts(), of_type("Q8_0", 16, 320)], torch.randn(3, 320)
    found = chooser(["cpu"], Device(), torch.float32).build(parts)(x)
    assert relative_error(found, reference.multiply(x, parts)) < 6e-4


@pytest.mark.usefixtures("c_kernels")
@pytest.mark.parametrize("has_row_per_slot", [False, True])
def test_c_experts(has_row_per_slot):
    matmuls = chooser(["cpu"], Device(), torch.float32)
    assert experts_error(matmuls, torch.float32, torch.randint(3, (9, 2)), has_row_per_slot) < 6e-4
    assert matmuls.used == {"cpu": 6}


def test_experts_that_mix_formats_go_to_plain_torch(caplog):
    matmuls = chooser(["cpu", "torch"], Device(), torch.float32)
    matmuls.build_experts([[of_type("EXL3_MCG_2", 32, 128), of_type("Q8_0", 32, 128)]], 2, None)
    assert matmuls.used == {"torch": 2} and "only some experts are in EXL3" in caplog.text


# Triton

# A width decides how states are found, and a codebook only what is made of them. So each width gets one codebook.
TRITON_KINDS = [f"EXL3_{Codebook(index % 3).name}_{bits}" for index, bits in enumerate(WIDTHS)]


def triton_error(parts, device, tokens, dtype=torch.float16, scale=1):
    x = (torch.randn(tokens, parts[0].inputs) * scale).to(dtype)
    found = chooser(["triton"], device, dtype).build(parts)(x)
    return max(map(relative_error, found, reference.multiply(x.float(), parts)))


@pytest.mark.parametrize("kind", TRITON_KINDS)
def test_triton_decodes_every_kind(kind, tuned_device):
    with tuned_device.torch:
        assert triton_error([of_type(kind, 128, 128)], tuned_device, 2) < 1e-3


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float16), (20, torch.bfloat16), (9, torch.float32)], ids=str)
def test_triton_fuses_unlike_parts(tokens, dtype, tuned_device):
    with tuned_device.torch:
        parts = mixed_parts()
        assert triton_error(parts if tokens == 1 else parts[1:], tuned_device, tokens, dtype) < TOLERANCES[dtype]


@pytest.mark.parametrize(("input_scale", "x_scale"), [(1e-3, 1e-2), (1e4, 1e3)])
def test_rotated_inputs_stay_in_the_range_of_fp16(input_scale, x_scale, tuned_device):
    with tuned_device.torch:
        trellis = of_type("EXL3_MCG_1", 128, 128).trellis
        scaled = replace(
            trellis, input_scales=trellis.input_scales * input_scale, output_scales=trellis.output_scales / input_scale
        )
        assert triton_error([QuantizedMatrix(scaled, None)], tuned_device, 1, scale=x_scale) < 1e-3


@pytest.mark.parametrize(("chosen", "has_row_per_slot"), [([[2, 1]], False), ([[0, -1], [1, 0], [0, -1]], True)])
def test_triton_experts(chosen, has_row_per_slot, tuned_device):
    with tuned_device.torch:
        matmuls = chooser(["triton"], tuned_device)
        assert experts_error(matmuls, torch.float16, torch.tensor(chosen), has_row_per_slot) < 1.5e-3
    assert [probe.backend_name for probe in matmuls.probes.values()] == ["triton"]


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_experts_in_host_memory_are_read_from_their_records(backend, tuned_device):
    with tuned_device.torch:
        records, matmuls = RecordWriter(3), chooser([backend], tuned_device)
        records.add_section([[torch.zeros(100)]] * 3)  # of another matmul
        projections = [[of_type(f"EXL3_MUL1_{bits}", 48, 96) for bits in (2, 1, 2)]]
        matmul = matmuls.build_experts(projections, 3, None, records)
        x, routes = torch.randn(1, 96).half(), Routes(torch.tensor([[2, 1]]).int(), torch.ones(1, 2))
        expected = reference.expert_matmul(ExpertWeights(projections, 3, None))(x.float(), routes)
        assert relative_error(matmul(x, routes, records.sample(routes.experts)), expected) < 1e-3


def test_a_batch_invariant_token_has_the_same_bits_whether_its_launch_is_split_or_not(tuned_device):
    with tuned_device.torch:
        target = MatmulTarget(tuned_device.torch, torch.float16, 1, (8, 6), torch.clone, batch_invariant=True)
        matmul = MatmulChooser(["triton"], "auto", target).build([of_type("EXL3_MCG_1", 64, 256).columns(slice(9))])
        x = torch.randn(130, 256).half()
        assert matmul(x[:1]).equal(matmul(x)[:1])


def test_a_library_without_exl3_hands_it_on_with_a_warning(tuned_device, caplog):
    with tuned_device.torch:
        matmuls = chooser(["humming", "triton"], tuned_device)
        matmuls.build([of_type("EXL3_MUL1_4", 128, 128)])
    assert matmuls.used == {"triton": 1} and "not used where the weights are in EXL3" in caplog.text


@pytest.mark.slow
def test_it_compiles_and_its_loop_keeps_the_weights_in_registers(triton):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_matmuls", "86", "EXL3_MUL1_4:1"]
    lines = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    rotation, matmul = map(json.loads, lines)
    assert (rotation["name"], matmul["name"]) == ("rotate_inputs_kernel", "trellis_matmul_kernel")
    assert not matmul["detours"] and not matmul["spilled_bytes"] and max(matmul["instructions_per_weight"]) < 7.5
