"""The device's KV pages and recurrent states."""

from collections import defaultdict

import torch
from torch import Tensor

from batching.families.blocks import AttentionSpec, DecoderConfig, DeltaSpec, Heads
from batching.ops.batch import LayerCache
from batching.ops.delta import DeltaCache
from batching.records import PAGE_TOKENS, Capacity


class Caches:
    """Made on the default device. The last page of each pool takes the writes of padding."""

    def __init__(self, config: DecoderConfig, capacity: Capacity, dtype: torch.dtype) -> None:
        owners: dict[Heads, list[str]] = defaultdict(list)
        for block in config.blocks:
            if isinstance(block, AttentionSpec) and not block.borrows:
                owners[block.heads].append(block.name)
        self.table_of = {heads: int(heads.window == capacity.window) for heads in owners}
        self.pools: dict[Heads, Tensor] = {}
        self.pages: dict[str, LayerCache] = {}
        for heads, names in owners.items():
            pages = capacity.table_pages[self.table_of[heads]] + 1
            pool = self.pools[heads] = torch.empty(
                len(names), 2, pages, heads.kv_count, PAGE_TOKENS, heads.dim, dtype=dtype
            )
            self.pages |= {name: LayerCache(*layer) for name, layer in zip(names, pool, strict=True)}

        self.slots: tuple[Tensor, ...] = ()  # each is [layers, slots, ...]
        self.states: dict[str, DeltaCache] = {}
        if recurrent := [block for block in config.blocks if isinstance(block, DeltaSpec)]:
            spec, lead = recurrent[0], (len(recurrent), capacity.states)
            self.slots = (
                torch.empty(*lead, spec.conv_width - 1, spec.channels, dtype=dtype),
                torch.empty(*lead, spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32),
            )
            self.states = {block.name: DeltaCache(*own) for block, *own in zip(recurrent, *self.slots, strict=True)}

        # In the scheduler's order. Each tensor is [layers, slots, ...].
        self.kinds = [
            [pool.flatten(0, 1) for heads, pool in self.pools.items() if self.table_of[heads] == table]
            for table in range(len(capacity.table_pages))
        ] + [list(self.slots)] * bool(self.slots)

    def copy_state(self, source: int, target: int) -> None:
        if source != target:
            for tensor in self.slots:
                tensor[:, target] = tensor[:, source]

    def zero(self) -> None:
        for tensor in (*self.pools.values(), *self.slots):
            tensor.zero_()
