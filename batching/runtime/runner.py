"""Runs steps of one model on one device."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batching.families import DecoderConfig
from batching.model.decoder import Decoder
from batching.ops.batch import Batch, LayerCache
from batching.ops.kernels import Kernels
from batching.records import PAGE_TOKENS, Capacity, StepPlan, StepResult
from batching.runtime.device import Device
from batching.runtime.graphs import Graphs
from batching.runtime.layout import Shape, encode
from batching.runtime.logprobs import PendingLogprobs
from batching.runtime.rows import Rows, row_bytes
from batching.scheduling.memory import Costs


def memory_costs(config: DecoderConfig, dtype: torch.dtype, context_tokens: int) -> Costs:
    kv_width = 2 * config.kv_heads * config.head_dim
    live_width = 3 * config.feed_forward + 4 * config.hidden + 3 * config.heads * config.head_dim + kv_width
    # The eager allocator and the graphs' pool each hold a step's activations, and neither packs them perfectly.
    return Costs(
        cached_token=len(config.windows) * kv_width * dtype.itemsize,
        step_token=3 * live_width * dtype.itemsize,
        row=row_bytes(context_tokens, config.vocabulary) + config.vocabulary * (3 * dtype.itemsize + 4),
    )


@dataclass(frozen=True, slots=True)
class _Sampled:
    plan: StepPlan
    tokens: Tensor
    logprobs: PendingLogprobs | None
    marks: tuple[Any, Any]


class DecoderRunner:
    def __init__(
        self,
        decoder: Decoder,
        config: DecoderConfig,
        capacity: Capacity,
        kernels: Kernels,
        device: Device,
        *,
        graphs: bool,
    ) -> None:
        self.capacity = capacity
        self.asynchronous = device.tuned
        self.kernels = kernels
        self.graphs = Graphs(device, enabled=graphs)
        self.rows = Rows(capacity, config.vocabulary, device)
        self._decoder, self._device, self._padded = decoder, device, graphs
        self._kv_heads = config.kv_heads
        with device.torch:
            dtype, page = decoder.norm.dtype, (config.kv_heads, PAGE_TOKENS, config.head_dim)
            self.cache = torch.empty(len(decoder.layers), 2, capacity.pages + 1, *page, dtype=dtype)
            self.logits = torch.empty(capacity.rows, config.vocabulary, dtype=dtype)
            self._inputs = torch.zeros(Shape.largest(capacity).words, dtype=torch.int32)
            self._sampled_rows, self._tokens = (torch.zeros(capacity.rows, dtype=torch.int32) for _ in range(2))
        self._layer_caches = [LayerCache(*layer) for layer in self.cache]
        self._shape, self._began = Shape(0, 0, 0), None
        self._in_flight: deque[_Sampled] = deque()

    def forward(self, plan: StepPlan) -> None:
        self._began = self._device.mark()
        for admission in plan.admissions:
            self.rows.admit(admission)
        shape = Shape.exact(plan.work)
        self._launch_forward(plan, shape.padded(self.capacity) if self._padded else shape)

    def sample(self, plan: StepPlan) -> None:
        count, device = self._shape.sequences, self._device
        self.graphs.run(count, partial(self._sample, count))
        logprobs = PendingLogprobs.launch(plan.work, self.logits, self._tokens, device)
        tokens = device.fetch(self._tokens[: len(plan.work)])
        self._in_flight.append(_Sampled(plan, tokens, logprobs, (self._began, device.mark())))

    def collect(self) -> StepResult:
        step = self._in_flight.popleft()
        elapsed_s = self._device.wait_between(*step.marks)
        pairs = zip(step.plan.work, step.tokens.tolist(), strict=True)
        tokens = tuple((token,) if work.samples else () for work, token in pairs)
        return StepResult(tokens, step.logprobs.read() if step.logprobs else {}, elapsed_s)

    def warm_up(self) -> None:
        """Run the largest step, all padding. Its graph sizes the pool that later ones fit into."""
        self._launch_forward(StepPlan((), ()), Shape.largest(self.capacity))

    def close(self) -> None:
        vars(self).clear()  # whoever still refers to this runner holds no memory through it

    def _launch_forward(self, plan: StepPlan, shape: Shape) -> None:
        rows, self._shape = self.rows, shape
        inputs = encode(plan.work, shape, rows.spare_row, rows.page_table.shape[1], rows.spare_page)
        self._inputs[: len(inputs)].copy_(self._device.stage(inputs), non_blocking=True)
        self.graphs.run(shape, partial(self._forward, shape))

    def _forward(self, shape: Shape) -> None:
        fields, state, table = shape.split(self._inputs), self.rows.state, self.rows.page_table
        table.view(-1).scatter_(0, fields.new_page_places.long(), fields.new_pages)
        # The host may not have seen the last token yet, so tokens and positions come from the rows.
        positions = state.lengths.index_select(0, fields.token_rows) + fields.token_offsets
        tokens = state.tokens.view(-1).index_select(0, positions.add(fields.token_rows, alpha=state.tokens.shape[1]))
        state.lengths.index_add_(0, fields.rows, fields.counts)

        batch = Batch(fields.token_rows, positions, fields.decodes, fields.tiles.view(-1, 2), table, self._kv_heads)
        x = self._decoder.embed(tokens)
        self.logits[: shape.sequences] = self._decoder.forward(
            x, fields.last_tokens, self._layer_caches, batch, self.kernels
        )
        self._sampled_rows[: shape.sequences] = fields.sampled_rows

    def _sample(self, count: int) -> None:
        self.kernels.sample(self.logits[:count], self._sampled_rows[:count], self.rows.state, self._tokens)
