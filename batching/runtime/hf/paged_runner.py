"""Runs a network of transformers on the paged KV cache, with one forward pass for all sequences of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batching.layers.decoder import Layers
from batching.layers.specs import DecoderConfig
from batching.ops.kernels import Kernels
from batching.runtime.batch_size import BatchSize
from batching.runtime.cuda_graphs import GraphCache
from batching.runtime.device import Device
from batching.runtime.hf.paged_attention import paged_logits
from batching.runtime.kv_cache import read_slots, slot_bytes, write_slots
from batching.runtime.prompt_outputs import PromptOutputs
from batching.runtime.sampling.sampler import Sampler
from batching.runtime.step_buffers import StepBuffers
from batching.types.memory import Capacity
from batching.types.step import StepPlan, StepResult


class PagedNetwork(NamedTuple):
    """A PagedNetwork is a network of transformers whose attention is ours."""

    network: Any
    config: DecoderConfig  # it has only the attention blocks, which are all that the KV cache depends on
    kernels: Kernels


class PagedRunner:
    """A PagedRunner has the native decoder's KV cache, batches and Sampler around a network of transformers."""

    def __init__(self, paged: PagedNetwork, capacity: Capacity, device: Device) -> None:
        self.capacity = capacity
        self.asynchronous = device.is_gpu
        self.kernels = paged.kernels
        self._network = paged.network
        self._blocks = paged.config.attention_blocks
        self._device = device

        dtype = paged.network.dtype
        self.graphs = GraphCache(device, enabled=False)
        self.sampler = Sampler(paged.config.vocab_size, dtype, capacity, self.kernels, device, self.graphs)
        self.logits = self.sampler.logits
        layers = Layers(paged.config, dtype, ropes={}, blocks=(), linears={})
        self._buffers = StepBuffers(layers, capacity, self.kernels, device, graphs=False)
        self.caches = self._buffers.caches

        # Of the latest forward pass:
        self._logit_rows = 0
        self._all_logits: Tensor | None = None  # only for prompt logprobs

    def forward(self, plan: StepPlan) -> None:
        self.sampler.begin_step(plan)
        if plan.speculates:
            self.sampler.stage_drafts(plan)
        size, _ = self._buffers.prepare_inputs(plan, BatchSize.of(plan))
        self._logit_rows = size.sequences
        self._buffers.update_page_tables(size)
        batch = self._buffers.forward_batch(size, None)
        tokens = self.sampler.tokens_of(batch)
        # A network may scale or cap its logits, so its head cannot be applied to hidden states afterwards.
        wanted = torch.arange(len(tokens), device=tokens.device) if plan.needs_hidden_states else batch.logit_indices
        logits = paged_logits(self._network, self._blocks, tokens, wanted, batch, self.kernels)
        logits = logits[:, : self.logits.shape[1]]
        if plan.needs_hidden_states:
            self._all_logits = logits
            logits = logits.index_select(0, batch.logit_indices)
        self.sampler.set_logits(logits, batch)

    def sample(self, plan: StepPlan) -> None:
        prompt_outputs = None
        if self._all_logits is not None:
            prompt_outputs = PromptOutputs(plan.work, self._all_logits, torch.nn.Identity(), self._device)
            self._all_logits = None
        self.sampler.sample(plan, self._logit_rows, prompt_outputs, forward_failures={})

    def collect(self) -> StepResult:
        return self.sampler.collect()

    @property
    def slot_bytes(self) -> list[int]:
        return [slot_bytes(tensors) for tensors in self.caches.kinds]

    def save(self, kind: int, slots: Sequence[int]) -> list[bytes]:
        return read_slots(self.caches.kinds[kind], slots)

    def restore(self, kind: int, slots: Sequence[int], contents: Sequence[bytes]) -> None:
        write_slots(self.caches.kinds[kind], slots, contents)

    def close(self) -> None:
        self._device.drop_graphs()
        vars(self).clear()  # whoever still refers to this runner holds no memory through it
