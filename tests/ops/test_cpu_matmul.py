"""The C matmuls against dequantized weights."""

import dataclasses
import math

import pytest
import torch

from batching.checkpoint.quant import ggml
from batching.checkpoint.quant.round_to_nearest import quantize
from batching.layers.linear import Linear
from batching.ops.matmul import reference
from batching.ops.matmul.base import ExpertWeights, MatmulTarget
from batching.ops.matmul.cpu import CpuMatmulBackend
from batching.ops.quantized import QuantizedMatrix
from batching.ops.reference.moe import Routes
from tests.support import matrices
from tests.support.direct import relative_error
from tests.support.matrices import file_bits, matrix

pytestmark = pytest.mark.usefixtures("c_kernels")

CPU = torch.device("cpu")
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
IN_BLOCKS = [*sorted(ggml.QUANTIZED_TYPES), "Q4_ZERO"]
TYPES = [*matrices.TYPES, "Q4_ZERO", *FLOATS]


def of_type(name, outputs, inputs):
    if name in FLOATS:
        return torch.randn(outputs, inputs).to(FLOATS[name])
    if name == "Q4_ZERO":
        return quantize(torch.randn(outputs, inputs) + torch.randn(outputs, 1), 4, CPU, in_c=False)
    return matrices.of_type(name, outputs, inputs)


def dense(part):
    return part.float().T if isinstance(part, torch.Tensor) else part.dequantize()


def matmuls(precise=True, keep=lambda tensor: tensor.clone(memory_format=torch.contiguous_format)):
    return CpuMatmulBackend(MatmulTarget(CPU, torch.float32, 1, (0, 0), keep, precise))


def worst_error(*parts, precise=True):
    """Of any token, in a batch that takes two bands. Smaller batches must give the very same bits."""
    weights = torch.cat([dense(part) for part in parts], dim=1)
    matmul, x = matmuls(precise).build(parts), torch.randn(71, len(weights))
    found = matmul(x)
    for count in (1, 2, 3, 4, 5, 26):
        assert matmul(x[:count]).equal(found[:count])
    return max(map(relative_error, found, x @ weights))


@pytest.mark.parametrize("name", TYPES)
def test_every_stored_type(name):
    rounded_codebook = name.startswith(("NF4", "FP8"))
    assert worst_error(of_type(name, 40, 512)) < (2e-6 if name in FLOATS else 5e-4 if rounded_codebook else 2e-4)


def test_8_bit_weights_keep_15_bit_activations():
    assert worst_error(of_type("Q8_0", 40, 512), precise=False) < 2e-4


@pytest.mark.parametrize("name", [name for name in IN_BLOCKS if name != "Q8_0"])
def test_8_bit_activations_cost_just_their_rounding(name):
    part, x = of_type(name, 40, 512), torch.randn(9, 16, 32)
    scales = x.abs().amax(-1, keepdim=True) / 127
    rounded = ((x / scales).round() * scales).flatten(1)
    assert relative_error(matmuls(precise=False).build([part])(x.flatten(1)), rounded @ dense(part)) < 1e-4
    assert 1e-3 < worst_error(part, precise=False) < 0.025


@pytest.mark.parametrize("name", sorted(ggml.QUANTIZED_TYPES))
def test_no_sum_overflows_where_all_products_are_large(name):
    part = of_type(name, 256, 256)
    weights = dense(part)
    for x in (torch.ones(2, 256), weights.T.sign().contiguous()):
        assert relative_error(matmuls(precise=False).build([part])(x), x @ weights) < 1e-4


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(2, 64), (3, 16), (4, 128), (5, 48), (6, 96), (7, 256), (8, 16)])
def test_every_width_with_a_short_last_group(bits, group_size, has_zeros):
    assert worst_error(matrix(64, (bits, group_size, 288, has_zeros))) < 1e-4


def test_matrices_side_by_side_whose_runs_and_scales_differ():
    first = matrix(161, (8, 32, 32, False), (5, 64, 160, False), (3, 128, 64, False))
    bf16 = [run.map(lambda each: each.bfloat16() if each.is_floating_point() else each) for run in first.runs]
    assert worst_error(first, of_type("Q4_K", 24, 256), dataclasses.replace(first, stored=tuple(bf16))) < 1e-4


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "NF4", "FP8"])
def test_extreme_inputs_spoil_only_their_own_token(name):
    part, x = of_type(name, 32, 128), torch.randn(7, 128)
    x[0], x[1], x[2], x[3, 5], x[4], x[5, 9], x[6, 9] = 1, x[1] * 1e20, x[2] * 1e-20, 1e4, 0, math.nan, math.inf
    found, expected = matmuls().build([part])(x), reference.multiply(x, [part])
    sizes = expected.abs().amax(1, keepdim=True)[:4]
    assert max(map(relative_error, found[:4] / sizes, expected[:4] / sizes)) < 1e-3
    assert not found[4].any() and not found[5:].isfinite().any()


def test_the_dense_matrix_can_be_had_back():
    part = of_type("Q4_K", 40, 256)
    linear = Linear(matmuls(precise=False).build([part]), 256)
    assert relative_error(linear.dequantize(torch.float32, "cpu"), part.dequantize()) < 1e-6


@pytest.mark.parametrize("name", matrices.TYPES)
def test_weights_stay_at_the_size_of_their_file(name):
    kept = []
    matmuls(keep=lambda tensor: kept.append(tensor.contiguous().clone()) or kept[-1]).build([of_type(name, 64, 1024)])
    growth = 8 * sum(tensor.nbytes for tensor in kept) / (64 * 1024) / file_bits(name)
    assert growth == 1 if name in ggml.QUANTIZED_TYPES else 1 <= growth <= 1.2


@pytest.mark.parametrize("name", [*IN_BLOCKS, *FLOATS])
def test_embeddings_are_read_from_the_layout_of_the_head(name):
    part, tokens = of_type(name, 37, 512), torch.tensor([36, 0, 17, 8, 17, 31])
    table = matmuls().build_table(part)
    assert relative_error(table.rows(tokens), dense(part).T[tokens]) < 1e-6
    for token in (-1, 37):
        with pytest.raises(IndexError, match="does not exist"):
            table.rows(torch.tensor([token]))


def permuted(part):
    return QuantizedMatrix(part.stored, torch.randperm(part.inputs, dtype=torch.int32))


EXPERTS = {
    "stacks of two types": lambda: [[of_type("IQ2_XS", 5 * 40, 256)], [of_type("Q4_K", 5 * 24, 256)]],
    "floats": lambda: [[of_type("BF16", 5 * 40, 256)], [of_type("F32", 5 * 3, 256)]],
    "runs": lambda: [[of_type("AWQ", 5 * 40, 256)], [of_type("FP8", 5 * 40, 256)]],
    "pieces": lambda: [[of_type("F16", 80, 256), of_type("Q6_K", 40, 256), permuted(of_type("AWQ", 80, 256))]],
    "orders that differ": lambda: [[permuted(of_type(name, 5 * 40, 256))] for name in ("AWQ", "Q5_0")],
}


@pytest.mark.parametrize("case", EXPERTS)
@pytest.mark.parametrize(("tokens", "by_slot"), [(1, False), (150, False), (7, True)])
def test_all_experts_in_one_call(case, tokens, by_slot):
    experts = ExpertWeights(EXPERTS[case](), 5, None)
    experts = dataclasses.replace(experts, bias=torch.randn(5, sum(experts.widths)) / 10)
    chosen = torch.stack([torch.tensor([0, 1, 3, 4])[torch.randperm(4)[:2]] for _ in range(tokens)]).int()
    x, routes = torch.randn(tokens * (1 + by_slot), 256), Routes(chosen, torch.ones(tokens, 2))
    found, expected = matmuls().build_experts(experts)(x, routes), reference.expert_matmul(experts)(x, routes)
    assert max(map(relative_error, found, expected)) < 5e-4


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", FLOATS)
def test_quantizing_in_c_gives_the_weights_of_its_reference(name, bits):
    weight = of_type(name, 33, 96)
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1].abs(), -weight[2].abs() * 1e4, weight[3] * 1e-9
    found, expected = (quantize(weight, bits, CPU, in_c).dequantize() for in_c in (True, False))
    torch.testing.assert_close(found, expected, rtol=0 if bits == 8 else 1e-3, atol=0)  # a fitted scale is a sum
