"""Tensor parallelism: the narrower model that one rank runs. Each block's spec says how it is sharded."""

from dataclasses import replace

from batching.layers.sharding import ShardPlan
from batching.layers.specs import DecoderConfig


class Shard:
    """A Shard is one rank's part of a model. Making one raises if the model cannot be divided among `ranks`."""

    def __init__(self, whole: DecoderConfig, ranks: int, rank: int = 0) -> None:
        self.plan = ShardPlan(ranks, rank)
        layers = []
        for layer in whole.layers:
            layers.append(tuple(block.shard(self.plan) for block in layer))
        self.config = replace(whole, layers=tuple(layers))
        pairs = zip(whole.attention_blocks, self.config.attention_blocks, strict=True)
        self.heads = {block.heads: sharded.heads for block, sharded in pairs}  # the rank's, by the whole model's
