"""Runs steps of the native decoder on one device."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from batching.layers.decoder import Decoder
from batching.layers.forward import ForwardBatch
from batching.ops.kernels import Kernels
from batching.runtime.batch_size import BatchSize, cuda_graph_sizes
from batching.runtime.device import Device
from batching.runtime.lora import Adapted
from batching.runtime.readout import Readout
from batching.runtime.sampling.sampler import SamplingRunner
from batching.runtime.step_buffers import StepBuffers
from batching.types.memory import Capacity
from batching.types.step import StepPlan
from batching.vision.overlay import ImageOverlay, Overlaid


class DecoderRunner(SamplingRunner):
    def __init__(self, decoder: Decoder, capacity: Capacity, kernels: Kernels, device: Device, *, graphs: bool) -> None:
        super().__init__(decoder.config.vocabulary, decoder.dtype, capacity, kernels, device, graphs)
        self.decoder, self.stage = decoder, StepBuffers(decoder, capacity, kernels, device, graphs)
        self.caches, self.read_adapter = self.stage.caches, self.stage.adapters.read
        self._kinds = self.caches.kinds
        self._states = torch.empty(
            capacity.step_tokens, decoder.config.hidden, dtype=decoder.dtype, device=device.torch
        )
        self._images = ImageOverlay(decoder, capacity, device) if decoder.tower else None
        if self.stage.pads_batches:
            largest = BatchSize.largest(capacity), None, False, False
            self.graphs.largest = largest, partial(self._forward, *largest)
        self._unrehearsed, self._graph_drops = deque[BatchSize](), -1

    @property
    def slot_bytes(self) -> list[int]:
        return [sum(part.nbytes // part.shape[1] for part in kind) for kind in self._kinds]

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        chosen = [part.transpose(0, 1).index_select(0, _on(part, slots)) for part in self._kinds[kind]]
        rows = [part.flatten(1).view(torch.uint8).cpu() for part in chosen]
        return [b"".join(each[index].numpy().data for each in rows) for index in range(len(slots))]

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        parts = self._kinds[kind]
        rows = torch.frombuffer(bytearray().join(contents), dtype=torch.uint8).view(len(slots), -1)
        for part, stored in zip(parts, rows.split([part[:, 0].nbytes for part in parts], dim=1), strict=True):
            values = stored.to(part.device).flatten().view(part.dtype)
            part.transpose(0, 1).index_copy_(0, _on(part, slots), values.view(len(slots), *part[:, 0].shape))

    def forward(self, plan: StepPlan) -> None:
        has_images = False
        if self._images:
            has_images, self._forward_failures = self._images.stage(plan)  # the tower's time is not the step's
        self._begin(plan)
        self._launch_forward(plan, BatchSize.of(plan), has_images)
        self.stage.snapshot_states(plan)

    def warm_up(self) -> None:
        """Capture the largest step and the common ones, so that the first requests do not wait for that."""
        shapes = cuda_graph_sizes(self.capacity) if self._device.captures_ahead else []
        # Even if a capture fails: tensor-parallel workers must all make the same steps.
        for shape in dict.fromkeys([BatchSize.largest(self.capacity), *(each for each in shapes if each.is_common)]):
            self._rehearse(shape)
        self._unrehearsed = deque(each for each in shapes if not each.is_common)
        self._graph_drops = self._device.graph_drops

    @property
    def has_graphs_to_capture(self) -> bool:
        if not (self._device.captures_ahead and self.graphs.enabled):
            return False
        return self._graph_drops != self._device.graph_drops or bool(self._unrehearsed)

    def capture_next(self) -> None:
        if self._graph_drops != self._device.graph_drops:  # after a wake, or once another runner has closed
            self._unrehearsed, self._graph_drops = deque(cuda_graph_sizes(self.capacity)), self._device.graph_drops
        if self.has_graphs_to_capture:
            self._rehearse(self._unrehearsed.popleft())

    def _rehearse(self, shape: BatchSize) -> None:
        """Run a step that is all padding. It changes no sequence, and counts in no metric."""
        launches, replays = dict(self._device.launches), self.graphs.replays
        self._launch_forward(StepPlan((), ()), shape)
        self._launch_sampler()
        self._device.synchronize()  # or a request could come to wait behind many of these
        self._device.launches.update(launches)
        self.graphs.replays = replays

    def _launch_forward(self, plan: StepPlan, exact: BatchSize, has_images: bool = False) -> None:
        shape, adapted = self.stage.prepare_inputs(plan, exact)
        self._sequences, key = shape.sequences, (shape, adapted, has_images, plan.reads_states)
        self.graphs.run(key, partial(self._forward, *key), self.stage.is_worth_a_graph(shape))

    def _read_out(self, plan: StepPlan) -> Readout:
        return Readout(plan.work, self._states, self.decoder.logits, self._device)

    def _forward(self, shape: BatchSize, adapted: Adapted | None, has_images: bool, keeps_states: bool) -> None:
        given, batch = self._embed(shape, adapted, has_images)
        layer_inputs = self.decoder.inputs_of_layers(given.tokens, given.x, batch, self.kernels)
        self._finish(batch, keeps_states, *self.decoder.run(given.x, layer_inputs, batch, self.kernels))

    def _embed(self, shape: BatchSize, adapted: Adapted | None, has_images: bool) -> tuple[Overlaid, ForwardBatch]:
        self.stage.update_page_tables(shape)
        batch = self.stage.forward_batch(shape, adapted)
        # The host may not have seen the last token yet, so tokens come from the rows.
        tokens = self.rows.state.tokens.view(-1).index_select(0, batch.token_indices)
        if batch.draft_tokens is not None:
            tokens = torch.where(batch.draft_tokens < 0, tokens, batch.draft_tokens)
        given = Overlaid(tokens, self.decoder.embeddings(tokens, self.kernels))
        if self._images:
            given = self._images.apply(given.tokens, given.x, batch.rows, batch.positions, has_images)
            batch = replace(batch, horizons=given.horizons, rope_positions=given.rope_positions)
        return given, batch

    def _finish(self, batch: ForwardBatch, keeps_states: bool, x: Tensor, residual: Tensor) -> None:
        selects = (batch.has_prefill or batch.draft_tokens is not None) and not keeps_states
        states = self.decoder.final_states(x, residual, batch.logit_indices if selects else None, self.kernels)
        if keeps_states:
            self._states[: len(states)] = states
            states = states.index_select(0, batch.logit_indices)
        self.logits[: len(states)] = self.decoder.logits(states)
        self._sampled_rows[: len(states)], self._places[: len(states)] = batch.sample_rows, batch.sample_positions


def _on(part: Tensor, slots: Sequence[int]) -> Tensor:
    return torch.tensor(slots, device=part.device)
