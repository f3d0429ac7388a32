"""The layers that one device holds, with all that a step needs to run them there."""

import numpy as np
import torch
from torch import Tensor

from batching.layers.decoder import Layers
from batching.layers.forward import ForwardBatch
from batching.ops.batch import Batch
from batching.ops.kernels import Kernels
from batching.runtime.device import Device
from batching.runtime.kv_cache import KVCache
from batching.runtime.lora import Adapted, AdapterSlots
from batching.runtime.step_buffer import SPAN_WORDS, Fields, Shape, encode
from batching.types.memory import Capacity
from batching.types.step import PAGE_TOKENS, StepPlan

_MOST_RECORDED_TOKENS = 32  # on a CPU; Python is a small share of a larger step


class Stage:
    """Its buffers never move, so graphs can refer to them."""

    def __init__(self, layers: Layers, capacity: Capacity, kernels: Kernels, device: Device, graphs: bool) -> None:
        self.padded = graphs and device.tuned
        self._capacity, self._device = capacity, device
        rows = capacity.rows + 1  # the last is for padding, and its tables hold the spare pages
        width = -(-capacity.context_tokens // (4 * PAGE_TOKENS)) * 4  # each table starts at a multiple of 16 bytes
        with device.torch:
            self.caches = KVCache(layers.config, capacity, layers.dtype)
            self._inputs = torch.zeros(Shape.most_words(capacity), dtype=torch.int32)
            tables = [torch.full((rows, width), spare, dtype=torch.int32) for spare in capacity.table_pages]
            self._tables = torch.stack(tables)
        self.adapters = AdapterSlots(layers, capacity, kernels, device)
        self._state_of: dict[int, int] = {}  # by row

    def begin(self, plan: StepPlan, exact: Shape) -> tuple[Shape, Adapted | None]:
        """Tell the device what the step does. Its launches depend on nothing but the result."""
        stage = self._device.stage
        for admission in plan.admissions:
            for table, pages in zip(self._tables, admission.page_tables, strict=True):
                table[admission.row, : len(pages)].copy_(stage(np.array(pages, np.int32)), non_blocking=True)
            self._state_of[admission.row] = admission.state
            if admission.snapshot is not None:
                self.caches.copy_state(admission.snapshot, admission.state)
        shape = exact.padded(self._capacity) if self.padded else exact
        state_of = self._state_of if self.caches.states else None
        inputs = encode(plan.work, shape, self._capacity, self._tables.shape[2], state_of)
        self._inputs[: len(inputs)].copy_(stage(inputs), non_blocking=True)
        return shape, self.adapters.stage(plan)

    def is_worth_a_graph(self, shape: Shape) -> bool:
        return self.padded or shape.tokens <= _MOST_RECORDED_TOKENS

    def fields(self, shape: Shape) -> Fields[Tensor]:
        return shape.split(self._inputs)

    def place(
        self, fields: Fields[Tensor], adapted: Adapted | None, horizons: Tensor | None, rope_positions: Tensor | None
    ) -> ForwardBatch:
        """This part runs inside the step's graph."""
        caches, tables, spans = self.caches, self._tables, fields.spans.view(-1, SPAN_WORDS)
        tables.view(-1).scatter_(0, fields.new_page_places.view(torch.int64), fields.new_pages)
        sites = fields.token_rows, fields.positions, fields.decodes, fields.tiles.view(-1, 2)
        batches = {
            heads: Batch(*sites, tables[table], heads.kv_count, heads.window, horizons if heads.two_way else None)
            for heads, table in caches.table_of.items()
        }
        adapt = self.adapters.hook(adapted, fields.token_rows) if adapted else None
        has_prompts, real_tokens = len(fields.tiles) > 0, fields.real_tokens if self.padded else None
        return ForwardBatch(
            batches, caches.pages, spans, caches.states, has_prompts, rope_positions, adapt, real_tokens
        )

    def end(self, plan: StepPlan) -> None:
        for work in plan.work:
            if work.snapshot is not None:
                self.caches.copy_state(self._state_of[work.row], work.snapshot)
