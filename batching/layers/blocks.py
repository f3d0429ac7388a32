"""The decoder's blocks. Each is made from its description and a WeightLoader."""

from collections.abc import Callable
from typing import Any

from batching.layers import attention, gated_delta_net, mlp, moe, residual, specs
from batching.layers.forward import Block
from batching.layers.weight_loader import WeightLoader

BLOCKS: dict[type[specs.Spec], Callable[[Any, WeightLoader], Block]] = {
    specs.AttentionSpec: attention.Attention,
    specs.DeltaSpec: gated_delta_net.DeltaNet,
    specs.FeedForwardSpec: mlp.FeedForward,
    specs.ExpertsSpec: moe.Experts,
    specs.SideExpertsSpec: moe.SideExperts,
    specs.OutputNormSpec: residual.OutputNorm,
    specs.RescaleSpec: residual.Rescale,
    specs.LayerInputSpec: residual.LayerInput,
}
