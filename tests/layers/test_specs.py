"""A block's spec is all that the memory estimate, LoRA and tensor parallelism need to know of it."""

from collections import Counter
from dataclasses import dataclass, replace

import pytest

from batching.distributed.tensor.shard import Shard
from batching.errors import ModelError
from batching.layers.projections import lora_target_shapes
from batching.layers.specs import AttentionSpec, BlockSpec, DecoderConfig, Heads, Projections, RecurrentState
from batching.memory.costs import decoder_costs
from batching.memory.kernel_layouts import KernelLayout
from batching.memory.matrix_formats import float_format
from batching.memory.weight_inventory import WeightInventory
from batching.memory.weights import weight_bytes

HIDDEN, VOCABULARY, WIDTH = 64, 100, 32
NAME = "model.layers.0.mixer"


@dataclass(frozen=True)
class NewBlockSpec(BlockSpec):
    """A kind of block that no source file knows."""

    width: int

    def linears(self, hidden):
        return [
            Projections(hidden, {f"{self.name}.in_proj": self.width}),
            Projections(self.width, {f"{self.name}.out_proj": hidden}),
        ]

    @property
    def recurrent_state(self):
        return RecurrentState(conv_shape=(3, self.width), matrices_shape=(2, self.width // 2, 8))

    def shard(self, plan):
        plan.split_outputs(f"{self.name}.in_proj", self.width)
        plan.split_inputs(f"{self.name}.out_proj", all_reduce=True)
        return replace(self, width=plan.divide(self.width, "channels"))


def decoder_of(*blocks):
    layers = tuple((block,) for block in blocks)
    return DecoderConfig(VOCABULARY, HIDDEN, layers, eps=1e-6, tied_head=True, native_context=128, stored_dtype=None)


def test_a_new_kind_of_block_is_counted_in_the_estimate():
    config = decoder_of(NewBlockSpec(NAME, WIDTH))
    formats = {matrix.name: Counter([float_format(2)]) for matrix in (config.embeddings, *config.matrices)}
    layout = KernelLayout("triton", item_bytes=2, on_gpu=True)
    estimate = weight_bytes(config, WeightInventory(formats, has_own_head=False), layout, embeddings_on_host=False)
    assert estimate == 2 * (VOCABULARY * HIDDEN + 2 * HIDDEN * WIDTH) + 4 * HIDDEN
    assert decoder_costs(config, item_bytes=2, context_tokens=128).state == 2 * 3 * WIDTH + 4 * WIDTH * 8


def test_a_new_kind_of_block_can_be_targeted_by_lora():
    assert lora_target_shapes(decoder_of(NewBlockSpec(NAME, WIDTH)), ["in_proj"]) == {
        f"{NAME}.in_proj": (HIDDEN, WIDTH)
    }


def test_a_new_kind_of_block_is_sharded():
    config = decoder_of(NewBlockSpec(NAME, WIDTH))
    shard = Shard(config, ranks=2, rank=1)
    assert shard.config.blocks == [NewBlockSpec(NAME, WIDTH // 2)]
    assert shard.plan.column_parallel[f"{NAME}.in_proj"].kept == list(range(WIDTH // 2, WIDTH))
    with pytest.raises(ModelError, match="cannot divide its 32 channels"):
        Shard(config, ranks=3)


def test_layers_that_share_heads_still_do_in_a_shard():
    heads = Heads(count=4, kv_count=1, dim=16, scale=0.25, rope={})
    shard = Shard(decoder_of(AttentionSpec("first", "norm", heads), AttentionSpec("second", "norm", heads)), ranks=2)
    first, second = shard.config.attention_blocks
    assert first.heads is second.heads is shard.heads[heads]
    assert (first.heads.count, first.heads.kv_count) == (2, 1)
