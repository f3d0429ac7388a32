"""The batch-invariant Triton kernels: they are right, and compiled they give a token the same bits in any batch.

The interpreter multiplies in numpy, whose sums do follow the batch, so there only the first is checked.
"""

import pytest
import torch

from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.ops.matmul import reference
from batching.ops.matmul.base import MatmulTarget
from batching.ops.matmul.choice import MatmulChooser
from batching.ops.reference.gated_delta_net import Decay
from batching.ops.reference.lora import LoRAMapping, LoRAWeights
from batching.ops.reference.moe import Routes
from batching.ops.triton.launch import intercept_launches
from tests.support.direct import relative_error
from tests.support.dtypes import compiles_kernels, roundings
from tests.support.matrices import of_type

COMPILED = compiles_kernels()
SIZES = (1, 13, 29, 61, 300) if COMPILED else (1, 200)


@pytest.fixture(autouse=True)
def on_device(tuned_device):
    torch.manual_seed(0)
    with tuned_device.torch:
        yield


@pytest.fixture
def matmuls(tuned_device, dtype, monkeypatch):
    """On so few multiprocessors that a lone token's inputs are split, and a large batch's are not."""

    def every_shape(device, key, tiles, run):
        first, *others = map(run, tiles if COMPILED else tiles[:1])
        assert all(map(first.equal, others))
        return first

    for module in ("matmul", "grouped_matmul"):
        monkeypatch.setattr(f"batching.ops.triton.{module}.tuned", every_shape)
    processors = 4 if COMPILED else 2
    target = MatmulTarget(tuned_device.torch, dtype, processors, (8, 6), torch.clone, batch_invariant=True)
    return MatmulChooser(["triton"], "auto", target)


def check_each_size(multiply, expected, dtype):
    """`multiply` takes indices of tokens."""
    launches = []
    with intercept_launches(lambda launch: (launches.append(launch), launch.run())):
        results = [multiply(torch.arange(size).flip(0)).view(size, -1).flip(0) for size in SIZES]
    for result in results:
        assert relative_error(result, expected[: len(result)]) < roundings(2, dtype)
        assert not COMPILED or result.equal(results[-1][: len(result)])
    return {launch.grid[2] > 1 for launch in launches if len(launch.grid) == 3}


@pytest.mark.parametrize("name", ["16 bits", "Q4_K", *(["Q6_K", "AWQ", "IQ2_XS"] if COMPILED else [])])
def test_a_matmul(name, matmuls, noise, dtype):
    inputs = 1024 if COMPILED else 512
    x = noise(SIZES[-1], inputs)
    if name == "16 bits":
        weight = noise(50, inputs)
        matmul, expected = matmuls.build_dense([weight]), x.float() @ weight.float().T
    else:
        parts = [of_type(name, 48, inputs).copied(lambda tensor: tensor.to(x.device))]
        matmul, expected = matmuls.build(parts), reference.multiply(x.float(), parts)
    assert check_each_size(lambda rows: matmul(x[rows]), expected, dtype) == {True, False}


@pytest.mark.skipif(not COMPILED, reason="the interpreter would add nothing to test_moe.py")
@pytest.mark.parametrize("name", ["16 bits", "Q4_K"])
def test_experts(name, matmuls, noise, dtype):
    x, chosen = noise(SIZES[-1], 1024), torch.rand(SIZES[-1], 4).topk(2).indices.int()
    stack = noise(4 * 32, 1024) if name == "16 bits" else of_type(name, 4 * 32, 1024).copied(lambda t: t.to(x.device))
    bias, ones = noise(4, 32), torch.ones(len(x), 2)
    matmul = matmuls.build_experts([[stack]], 4, bias)
    by_expert = x.float() @ stack.float().T if name == "16 bits" else reference.multiply(x.float(), [stack])
    expected = (by_expert.view(-1, 4, 32) + bias)[torch.arange(len(x))[:, None], chosen].flatten(1)
    check_each_size(lambda rows: matmul(x[rows], Routes(chosen[rows], ones[rows])), expected, dtype)


def test_an_adapter_of_three_slots_beside_others(noise, dtype):
    ints = lambda *values: torch.tensor(values, dtype=torch.int32)  # noqa: E731
    x, before, lora = noise(3, 64), noise(3, 40), LoRAWeights(noise(6, 1, 16, 64) / 8, noise(6, 16, 40))
    alone = LoRAMapping(ints(0, 0, 4), ints(3, 4, 5, 3), ints(4, 4, 4, -1))
    beside = LoRAMapping(ints(1, 0, 4), ints(0, 1, 2, 3, 4, 5, 0, 0), ints(1, 1, 1, 4, 4, 4, -1, -1))
    results = []
    for mapping in (alone, beside):
        found, expected = before.clone(), before.clone()
        triton_kernels(8, deterministic=True).adapt(x, found, lora, mapping, 40)
        REFERENCE_KERNELS.adapt(x, expected, lora, mapping, 40)
        assert relative_error(found, expected) < roundings(3, dtype)
        results.append(found[1:])
    assert torch.equal(*results)


def test_the_recurrences_in_any_chunks(noise, dtype):
    x, gates, taps = noise(19, 64), noise(19, 2), torch.randn(4, 64)
    decay = Decay(-torch.rand(1), torch.randn(1))

    def run(kernels, ends):
        recent, states, outputs = noise(1, 3, 64), torch.randn(1, 1, 24, 16), []
        for start, end in zip((0, *ends), ends, strict=False):
            spans = torch.tensor([[0, end - start, 0, start, 0]], dtype=torch.int32)
            qkv = kernels.convolve(x[start:end], taps, recent, spans)
            outputs.append(kernels.delta_rule(qkv, gates[start:end].clone(), decay, states, spans, end - start > 1))
        return torch.cat(outputs), states

    whole, chunked = (run(triton_kernels(8, deterministic=True), ends) for ends in ((19,), (1, 4, 18, 19)))
    assert all(map(torch.equal, whole, chunked))
    assert max(map(relative_error, whole, run(REFERENCE_KERNELS, (19,)))) < roundings(10, dtype)
