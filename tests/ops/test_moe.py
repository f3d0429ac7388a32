import math
from dataclasses import replace

import pytest
import torch

from batching.ops.matmul.choice import MatmulFailure
from batching.ops.reference import moe as references
from batching.ops.reference.moe import Routes
from batching.ops.triton.launch import intercept_launches
from batching.runtime.device import GPU, Device
from tests.support.direct import relative_error
from tests.support.matrices import chooser, matrix, of_type

COUNT, INPUTS, WIDTH = 4, 96, 16


def shuffled(part):
    return replace(part, order=torch.randperm(part.inputs).int())


# Each gives a gate and an up projection of four experts.
STACKS = {
    "16-bit": lambda: [[torch.randn(n * WIDTH, INPUTS).bfloat16() for n in sizes] for sizes in ([4], [1, 3])],
    "MXFP4": lambda: [[of_type("MXFP4", n * WIDTH, INPUTS, 0.3) for n in sizes] for sizes in ([4], [3, 1])],
    "one order for both": lambda: [[shuffled(matrix(WIDTH, (4, 32, INPUTS, True))) for _ in range(COUNT)]] * 2,
    "own runs and orders": lambda: [
        [shuffled(matrix(WIDTH, (5, 32, 32 * n, False), (4, 32, INPUTS - 32 * n, False))) for n in (1, 2, 2, 1)],
        [matrix(2 * WIDTH, (4, 32, INPUTS, False)), shuffled(matrix(2 * WIDTH, (4, 32, INPUTS, False)))],
    ],
    "half quantized": lambda: [[torch.randn(COUNT * WIDTH, INPUTS).half()], [of_type("Q8_0", COUNT * WIDTH, INPUTS)]],
}


def by_formula(projections, bias, x, routes):
    def dequantized(piece):
        if isinstance(piece, torch.Tensor):
            return piece.float()
        return piece.dequantize()[slice(None) if piece.order is None else piece.order.argsort()].T

    stacks = [
        torch.cat([dequantized(piece) for piece in pieces]).unflatten(0, (len(bias), -1)) for pieces in projections
    ]
    chosen = routes.experts.flatten()
    given = x.float().repeat_interleave(len(chosen) // len(x), dim=0)
    return torch.einsum("soi,si->so", torch.cat(stacks, dim=1)[chosen], given) + bias[chosen]


def random_routes(tokens, count=COUNT):
    return references.route(torch.randn(tokens, count), 2, True, None)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("backend", ["cpu", "dequantized", "torch"])
def test_on_a_cpu(backend, stack):
    projections, bias, routes = STACKS[stack](), torch.randn(COUNT, 2 * WIDTH), random_routes(5)
    matmuls = chooser([backend], Device(), torch.float32, precise=True)
    matmul = matmuls.build_experts(projections, COUNT, bias)
    for x in torch.randn(5, INPUTS), torch.randn(10, INPUTS):
        assert relative_error(matmul(x, routes), by_formula(projections, bias, x, routes)) < 1e-3
    assert matmuls.capturable == (backend == "cpu")  # the others read the routes on the host


@pytest.mark.parametrize(("stack", "tokens"), [*((stack, 1) for stack in STACKS), ("16-bit", 70), ("MXFP4", 9)])
def test_grouped_matmuls(stack, tokens, tuned_device):
    with tuned_device.torch:
        projections, bias, routes = STACKS[stack](), torch.randn(COUNT, 2 * WIDTH), random_routes(tokens)
        matmuls = chooser(["humming", "triton"], tuned_device)
        x = torch.randn(tokens, INPUTS).half()
        found = matmuls.build_experts(projections, COUNT, bias)(x, routes)
        assert relative_error(found, by_formula(projections, bias, x, routes)) < 1e-3
    assert matmuls.capturable


@pytest.mark.parametrize("chosen", [[[-1, -1]], [[-1, 2]], [[3, 0], [-1, -1], [0, 1]] + [[-1, -1]] * 9])
@pytest.mark.parametrize(
    ("backend", "stack"), [("triton", "16-bit"), ("triton", "one order for both"), ("torch", "MXFP4")]
)
def test_slots_without_an_expert_are_skipped(backend, stack, chosen, tuned_device):
    with tuned_device.torch:
        projections, bias = STACKS[stack](), torch.randn(COUNT, 2 * WIDTH)
        routes = Routes(torch.tensor(chosen).int(), torch.ones(len(chosen), 2))
        x, routed = torch.randn(len(chosen), INPUTS).half(), routes.experts.flatten() >= 0
        found = chooser([backend], tuned_device).build_experts(projections, COUNT, bias)(x, routes)
        expected = by_formula(projections, bias, x, routes)
    assert found.shape == expected.shape
    torch.testing.assert_close(found[routed].float(), expected[routed], rtol=0.01, atol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["16-bit", "Q4_K", "IQ4_XS", "IQ2_XS"])
def test_many_experts_in_every_tile(name, dtype):
    """Too large for the interpreter."""
    gpu, count = GPU(0), 64
    with gpu.torch:
        stack = [[torch.randn(count * 48, 512) if name == "16-bit" else of_type(name, count * 48, 512)]]
        matmul = chooser(["triton"], gpu, dtype).build_experts(stack, count, None)
        for tokens in 1, 8, 30, 250, 500, 2048:
            x, routes = torch.randn(tokens, 512).to(dtype), random_routes(tokens, count)
            assert relative_error(matmul(x, routes), by_formula(stack, torch.zeros(count, 48), x, routes)) < 0.01


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float16), (9, torch.bfloat16), (70, torch.float16)], ids=str)
def test_gate_and_up_of_different_types_replay_as_one_launch(tokens, dtype, tuned_device):
    tuned_device.enter_thread()
    with tuned_device.torch:
        stacks = [of_type("IQ2_XXS", n * WIDTH, 256) for n in (1, 3)], [of_type("IQ4_XS", COUNT * WIDTH, 256)]
        bias, routes = torch.randn(COUNT, 2 * WIDTH) / 10, random_routes(tokens)
        matmul = chooser(["triton"], tuned_device, dtype).build_experts(stacks, COUNT, bias)
        x, out, launched = torch.zeros(tokens, 256, dtype=dtype), torch.zeros(2 * tokens, 2 * WIDTH, dtype=dtype), []
        with intercept_launches(lambda launch: (launched.append(launch.kernel.fn.__name__), launch.run())):
            matmul(x, routes)
        replay = tuned_device.capture(lambda: out.copy_(matmul(x, routes)))
        x.normal_()
        replay()
        assert relative_error(out, by_formula(stacks, bias, x, routes)) < (1e-3 if dtype == torch.float16 else 6e-3)
    assert launched.count("matmul_kernel") == 1


def test_experts_of_a_grid_type_with_an_order(tuned_device):
    with tuned_device.torch:
        stack, routes = [[shuffled(of_type("IQ3_XXS", COUNT * WIDTH, 256))]], random_routes(2)
        x = torch.randn(2, 256).half()
        found = chooser(["triton"], tuned_device).build_experts(stack, COUNT, None)(x, routes)
        assert relative_error(found, by_formula(stack, torch.zeros(COUNT, WIDTH), x, routes)) < 1e-3


@pytest.mark.parametrize("tokens", [1, 13, 40])
def test_16_bit_experts_in_every_shape(tokens, tuned_device, monkeypatch):
    from batching.ops.triton import grouped_matmul

    offered = []
    monkeypatch.setattr(grouped_matmul, "tuned", lambda device, key, tiles, run: offered.extend(map(run, tiles)))
    with tuned_device.torch:
        stack, routes, x = STACKS["16-bit"](), random_routes(tokens), torch.randn(tokens, INPUTS).half()
        chooser(["triton"], tuned_device).build_experts(stack, COUNT, None)(x, routes)
        expected = by_formula(stack, torch.zeros(COUNT, 2 * WIDTH), x, routes)
    assert len(offered) > 1 and max(relative_error(found, expected) for found in offered) < 1e-3


def test_experts_of_several_blocks_and_splits(tuned_device):
    with tuned_device.torch:
        projections, routes = [[of_type("IQ4_XS", 3 * 144, 256)]], Routes(torch.tensor([[2]]).int(), torch.ones(1, 1))
        x = torch.randn(1, 256).half()
        found = chooser(["triton"], tuned_device).build_experts(projections, 3, None)(x, routes)
        assert relative_error(found, by_formula(projections, torch.zeros(3, 144), x, routes)) < 1e-3


@pytest.mark.parametrize(("count", "tokens", "lean", "padding"), [(5, 1100, 0, 0), (5, 90, 50, 70), (40, 11, 0, 3)])
def test_each_routed_slot_is_in_one_tile_of_its_own_expert(count, tokens, lean, padding, tuned_device):
    from batching.ops.triton.grouped_matmul import Tiler

    with tuned_device.torch:
        routes = references.route(torch.randn(tokens, count) + lean * torch.arange(count), 2, True, None)
        routes.experts[:padding] = -1
        launches = []
        with intercept_launches(launches.append):
            tiles = Tiler()(torch.empty(tokens, 1), routes, count).slots
        tiles.fill_(-2)  # shows a place that the sort leaves unwritten
        launches[0].run()
    assert tiles[tiles != -1].sort().values.tolist() == list(range(2 * padding, 2 * tokens))
    experts = routes.experts.flatten()[tiles]
    assert ((tiles == -1) | (experts == experts[:, :1]) & (tiles[:, :1] != -1)).all()


def test_a_replayed_layer_follows_new_routes_and_keeps_nan_in_its_row(tuned_device):
    from batching.ops.triton import moe

    tuned_device.enter_thread()
    with tuned_device.torch:
        stacks = [[of_type("Q8_0", COUNT * 32, 32, 0.01)]], [[torch.randn(COUNT * 32, 32).half()]]
        matmuls, bias = chooser(["triton"], tuned_device), torch.zeros(COUNT, 32)
        up, down = (matmuls.build_experts(stack, COUNT, None) for stack in stacks)
        x, out = torch.randn(3, 32).half(), torch.zeros(3, 32).half()

        def layer():
            routes = moe.route(x[:, :COUNT], 2, True, None)
            out.copy_(moe.combine(down(up(x, routes), routes), routes, None, None))

        launched = []
        with intercept_launches(lambda launch: (launched.append(launch.kernel.fn.__name__), launch.run())):
            layer()
        assert launched == ["route_kernel", "sort_kernel", "matmul_kernel", "matmul_16_kernel", "combine_kernel"]
        replay = tuned_device.capture(layer)
        x.neg_()[1] = math.nan
        replay()
        routes = references.route(x[:, :COUNT], 2, True, None)
        slots = by_formula(stacks[1], bias, by_formula(stacks[0], bias, x, routes), routes)
        assert relative_error(out[::2], references.combine(slots, routes, None, None)[::2]) < 2e-3


def test_probes_reach_every_tile_and_blame_a_wrong_matmul(tuned_device, monkeypatch):
    with tuned_device.torch:
        matmuls = chooser(["triton"], tuned_device)
        matmul = matmuls.build_experts(STACKS["16-bit"](), COUNT, None)
        (probe,) = matmuls.probes.values()
        probed, served = set(), set()
        with intercept_launches(lambda launch: (probed.add(launch.variant), launch.run())):
            probe.run()
        with intercept_launches(lambda launch: served.add(launch.variant)):
            for tokens in range(1, 300):
                matmul(torch.zeros(tokens, INPUTS).half(), random_routes(tokens))
        assert served == probed
        with pytest.raises(MatmulFailure, match="differs from its reference"):
            replace(probe, expected=probe.expected.roll(1, 0)).run()


def test_experts_that_cannot_be_grouped_go_to_plain_torch(tuned_device, caplog):
    with tuned_device.torch:
        matmuls = chooser(["triton", "torch"], tuned_device)
        matmuls.build_experts([[of_type("Q8_0", 2 * 24, 32)]], 2, None)
    assert matmuls.used == {"torch": 2} and not matmuls.capturable
    assert "triton's kernels are not used where an expert has 24 outputs" in caplog.text


@pytest.fixture(params=["reference", "kernel"])
def kernels(request, tuned_device):
    from batching.ops.triton import moe

    with tuned_device.torch:
        yield references if request.param == "reference" else moe


@pytest.mark.parametrize(("count", "top_k", "renormalize"), [(512, 10, True), (6, 2, False), (3, 3, True)])
def test_routing_follows_the_formula_and_breaks_ties_by_index(count, top_k, renormalize, kernels):
    logits, gains = (torch.randn(3, count) * 2).round().half(), None if renormalize else torch.rand(count)
    logits[0] = torch.tensor([-0.0, 0.0, -1.0]).repeat(count)[:count]
    routes = kernels.route(logits, top_k, renormalize, gains)
    for row, experts, weights in zip(logits.tolist(), routes.experts.tolist(), routes.weights.tolist(), strict=True):
        assert experts == sorted(range(count), key=lambda expert: -row[expert])[:top_k]
        total = sum(math.exp(row[expert]) for expert in (experts if renormalize else range(count)))
        expected = [math.exp(row[each]) / total * (1 if gains is None else float(gains[each])) for each in experts]
        assert weights == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN)")
def test_rows_of_padding_get_experts_that_exist(kernels):
    logits = torch.tensor([[math.nan] * 5, [-math.inf] * 5, [math.nan, 1, math.inf, -math.inf, math.nan]])
    assert kernels.route(logits, 3, True, None).experts.tolist() == [[0, 1, 2], [0, 1, 2], [2, 1, 0]]


def test_combining_follows_the_formula(kernels):
    routes, slots, shared, gate = random_routes(3), torch.randn(6, 600), torch.randn(3, 600), torch.randn(3, 2)[:, 1:]
    mixed = routes.weights[:, :1] * slots[::2] + routes.weights[:, 1:] * slots[1::2]
    assert relative_error(kernels.combine(slots, routes, None, None), mixed) < 1e-6
    assert relative_error(kernels.combine(slots, routes, shared, gate), mixed + shared / (1 + (-gate).exp())) < 1e-6
