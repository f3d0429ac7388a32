"""The device's KV pages and recurrent states."""

from collections import defaultdict
from itertools import chain

import torch
from torch import Tensor

from batching.layers.specs import AttentionSpec, DecoderConfig, GatedDeltaNetSpec, Heads
from batching.ops.batch import LayerCache
from batching.ops.cpu.pages import ask_for_huge_pages
from batching.ops.reference.gated_delta_net import DeltaCache
from batching.types.memory import Capacity
from batching.types.step import PAGE_TOKENS


class KVCache:
    """Made on the default device. The last page of each pool takes the writes of padding."""

    def __init__(self, config: DecoderConfig, capacity: Capacity, dtype: torch.dtype) -> None:
        owners: dict[Heads, list[str]] = defaultdict(list)
        for block in config.blocks:
            if isinstance(block, AttentionSpec) and not block.borrows:
                owners[block.heads].append(block.name)
        self.table_of = {heads: int(heads.window == capacity.window) for heads in owners}
        self.pools: dict[Heads, list[Tensor]] = {}  # keys and values, then any peaks: [layers, 2, pages, ...]
        self.pages: dict[str, LayerCache] = {}
        for heads, names in owners.items():
            pages = capacity.table_pages[self.table_of[heads]] + 1
            forms = [(heads.dim, torch.int8), (1, torch.float32)] if capacity.cache_8bit else [(heads.dim, dtype)]
            slots = len(names), 2, pages, heads.kv_count, PAGE_TOKENS
            pools = self.pools[heads] = [torch.empty(*slots, width, dtype=kind) for width, kind in forms]
            ask_for_huge_pages(pools[0])
            self.pages |= {name: LayerCache(*chain(*own)) for name, *own in zip(names, *pools, strict=True)}

        self.slots: tuple[Tensor, ...] = ()  # each is [layers, slots, ...]
        self.states: dict[str, DeltaCache] = {}
        if recurrent := [block for block in config.blocks if isinstance(block, GatedDeltaNetSpec)]:
            spec, lead = recurrent[0], (len(recurrent), capacity.states)
            self.slots = (
                torch.empty(*lead, spec.conv_width - 1, spec.channels, dtype=dtype),
                torch.empty(*lead, spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32),
            )
            self.states = {block.name: DeltaCache(*own) for block, *own in zip(recurrent, *self.slots, strict=True)}

        # In the scheduler's order. Each tensor is [layers, slots, ...].
        self.kinds = [
            [
                pool.flatten(0, 1)
                for heads, pools in self.pools.items()
                if self.table_of[heads] == table
                for pool in pools
            ]
            for table in range(len(capacity.table_pages))
        ] + [list(self.slots)] * bool(self.slots)

    def copy_state(self, source: int, target: int) -> None:
        if source != target:
            for tensor in self.slots:
                tensor[:, target] = tensor[:, source]

    def zero(self) -> None:
        for tensor in chain(*self.kinds):
            tensor.zero_()
