"""The decoder's blocks. Each is made from its description and a WeightLoader."""

from collections.abc import Callable
from typing import Any

from batching.families import blocks as specs
from batching.model.blocks import attention, delta, experts, feed_forward, residual
from batching.model.step import Block
from batching.model.weights import WeightLoader

BLOCKS: dict[type[specs.Spec], Callable[[Any, WeightLoader], Block]] = {
    specs.AttentionSpec: attention.Attention,
    specs.DeltaSpec: delta.DeltaNet,
    specs.FeedForwardSpec: feed_forward.FeedForward,
    specs.ExpertsSpec: experts.Experts,
    specs.SideExpertsSpec: experts.SideExperts,
    specs.OutputNormSpec: residual.OutputNorm,
    specs.RescaleSpec: residual.Rescale,
    specs.LayerInputSpec: residual.LayerInput,
}
