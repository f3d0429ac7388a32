"""Sigmoid and grouped routing in each implementation, against the routers of transformers."""

import math

import pytest
import torch

from batching.ops.cpu.layers import cpu_kernels
from batching.ops.reference import moe as references
from batching.ops.reference.moe import Routes, Scoring


@pytest.fixture(params=["reference", "c", "triton"])
def kernels(request, tuned_device):
    from batching.ops.triton import moe

    if request.param == "c" and tuned_device.torch.type != "cpu":
        pytest.skip("the C kernels take the host's tensors")
    with tuned_device.torch:
        yield {"reference": references, "c": cpu_kernels(), "triton": moe}[request.param]


def by_expert(experts, weights, count):
    """transformers gives a token's experts in any order."""
    return torch.zeros(len(experts), count).scatter_(1, experts.long(), weights)


def theirs(router_class, config, logits, bias=None):
    router = router_class(config)
    router.weight.data = torch.eye(logits.shape[1])
    if bias is not None:
        router.e_score_correction_bias = bias
    _, weights, experts = router(logits)
    return by_expert(experts, weights.detach(), logits.shape[1])


@pytest.mark.parametrize(
    ("count", "top_k", "groups", "top_groups", "renormalize", "has_bias"),
    [(256, 8, 8, 4, True, True), (160, 8, 1, 1, True, True), (12, 3, 3, 2, False, False), (6, 2, 1, 1, True, False)],
)
def test_sigmoid_routing_is_that_of_glm(count, top_k, groups, top_groups, renormalize, has_bias, kernels):
    from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeConfig, Glm4MoeTopkRouter

    torch.manual_seed(0)
    logits = torch.randn(4, count + 3)[:, :count]
    bias = torch.randn(count) * 0.2 - 1 if has_bias else None  # so that some merits are negative
    sizes = {"hidden_size": count, "n_routed_experts": count, "num_experts_per_tok": top_k}
    config = Glm4MoeConfig(
        **sizes, n_group=groups, topk_group=top_groups, norm_topk_prob=renormalize, routed_scaling_factor=2.5
    )
    scoring = Scoring(True, bias, groups, top_groups)
    routes = kernels.route(logits, top_k, renormalize, torch.full((count,), 2.5), scoring)
    torch.testing.assert_close(by_expert(*routes, count), theirs(Glm4MoeTopkRouter, config, logits, bias))
    assert routes.experts.equal(references.route(logits, top_k, renormalize, None, scoring).experts)


def test_grouped_softmax_routing_is_that_of_deepseek_v2(kernels):
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Config, DeepseekV2TopkRouter

    torch.manual_seed(0)
    logits = torch.randn(4, 160)
    sizes = {"hidden_size": 160, "n_routed_experts": 160, "num_experts_per_tok": 6}
    config = DeepseekV2Config(**sizes, n_group=8, topk_group=3, topk_method="group_limited_greedy")
    routes = kernels.route(logits, 6, False, None, Scoring(False, None, 8, 3))
    torch.testing.assert_close(by_expert(*routes, 160), theirs(DeepseekV2TopkRouter, config, logits))


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN|overflow)")
def test_ties_go_to_the_first_and_padding_gets_experts_that_exist(kernels):
    logits = torch.tensor([[0.0] * 6, [-200.0] * 6, [math.nan] * 6])
    routes = kernels.route(logits, 3, True, None, Scoring(True, torch.zeros(6), 3, 2))
    assert routes.experts.tolist() == [[0, 1, 2]] * 3
    assert routes.weights[:2].flatten().tolist() == pytest.approx([1 / 3] * 3 + [0] * 3)


def test_a_shared_expert_without_a_gate_is_added_whole(kernels):
    routes = Routes(torch.zeros(3, 1, dtype=torch.int32), torch.rand(3, 1))
    slots, shared = torch.randn(3, 48), torch.randn(3, 48)
    torch.testing.assert_close(kernels.combine(slots, routes, shared, None), slots * routes.weights + shared)
