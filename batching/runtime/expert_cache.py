"""A GPU's cache of the routed experts that stay in host memory.

Each layer has the same count of slots, which are always full, and evicts its least recently used expert. The table is
on the device, where kernels update it and fetch the misses, so a CUDA graph can hold a step. A *staging buffer* has
room for the rest of one layer, for a step that needs more experts than there are slots.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from batching.layers.host_experts import ComputesMisses, HostExperts, HostLayer, RunMLPs
from batching.ops.expert_records import LINE_WORDS, CachedExperts
from batching.ops.kernels import Kernels
from batching.ops.reference import expert_cache as reference
from batching.ops.reference.expert_cache import ALL_MISSES, ExpertTable
from batching.ops.reference.moe import Routes
from batching.runtime.device import Device
from batching.types.memory import Capacity, staging_buffers, streaming_tokens


class ExpertCache:
    """An ExpertCache brings each step's experts to the device. Like a KV cache, it lives as long as its runner."""

    def __init__(self, host: HostExperts, capacity: Capacity, kernels: Kernels, device: Device) -> None:
        self._host = host
        self._kernels = kernels
        self._device = device
        spec = host.layers[0].spec
        self._streaming_tokens = streaming_tokens(spec.count, spec.top_k)
        self._join_stream: Callable[[], None] = lambda: None

        slots = min(capacity.expert_slots, spec.count)
        record_lines = [layer.record_lines for layer in host.layers]
        self._buffer_count = staging_buffers(len(host.layers), capacity.step_tokens >= self._streaming_tokens)
        self._buffer_lines = (spec.count - slots) * max(record_lines)
        first_line = self._buffer_count * self._buffer_lines
        self._pool = device.empty_words(first_line + slots * sum(record_lines), LINE_WORDS)

        self._counts = host.counts.to(device.torch, copy=True)
        self._tables = []
        for layer in host.layers:
            self._tables.append(ExpertTable.filled(spec.count, slots, first_line, layer.record_lines, self._counts))
            first_experts = layer.records.lines[:slots].flatten(0, 1)
            self._pool[first_line : first_line + len(first_experts)].copy_(first_experts, non_blocking=True)
            first_line += len(first_experts)

    def __call__(self, layer: HostLayer, x: Tensor, routes: Routes, run_mlps: RunMLPs) -> Tensor:
        """A step must call it for every layer, in their order."""
        cached = self._cached(layer)
        cpu = self._host.cpu
        if len(x) >= self._streaming_tokens:
            self._stream(layer, routes)
            return run_mlps(x, routes, cached)

        if cpu and len(x) <= cpu.most_tokens:
            out = self._run_beside_the_cpu(cpu, layer, x, routes, run_mlps)
        else:
            self._assign(layer, routes, ALL_MISSES, streams=False)
            self._fetch(layer)
            out = run_mlps(x, routes, cached)
        if layer is self._host.layers[-1]:
            self._host.counts.copy_(self._counts, non_blocking=True)
        return out

    def _stream(self, layer: HostLayer, routes: Routes) -> None:
        """Waits for this layer's experts, and starts on the next layer's, which go to the other staging buffer."""
        if layer.index == 0:
            self._start_streaming(layer, routes)
        self._join_stream()
        if layer is not self._host.layers[-1]:
            self._start_streaming(self._host.layers[layer.index + 1], routes)

    def _start_streaming(self, layer: HostLayer, any_routes: Routes) -> None:
        self._assign(layer, any_routes, ALL_MISSES, streams=True)
        self._join_stream = self._device.in_background(partial(self._fetch, layer))

    def _run_beside_the_cpu(
        self, cpu: ComputesMisses, layer: HostLayer, x: Tensor, routes: Routes, run_mlps: RunMLPs
    ) -> Tensor:
        """The CPU computes the misses that are not fetched, while the bus brings the others."""
        self._assign(layer, routes, cpu.fetch_share, streams=False)
        experts = routes.experts.clamp(0, layer.spec.count - 1)  # padding may count as either's
        is_for_cpu = self._tables[layer.index].starts[experts] < 0
        cpu_experts = torch.where(is_for_cpu, routes.experts, -1)
        cpu_inputs = x.float()
        cpu_outputs = cpu_inputs.new_empty(cpu_experts.numel(), x.shape[1])
        join = self._device.in_background(partial(cpu.compute, layer, cpu_inputs, cpu_experts, cpu_outputs))

        self._fetch(layer)
        own_routes = routes._replace(experts=torch.where(is_for_cpu, -1, routes.experts))
        out = run_mlps(x, own_routes, self._cached(layer))
        join()
        return torch.where(is_for_cpu.view(-1, 1), cpu_outputs.to(out.dtype), out)

    def _cached(self, layer: HostLayer) -> CachedExperts:
        return CachedExperts(self._pool, self._tables[layer.index].starts)

    def _assign(self, layer: HostLayer, routes: Routes, fetch_share: int, streams: bool) -> None:
        staging_line = layer.index % self._buffer_count * self._buffer_lines
        table = self._tables[layer.index]
        self._kernels.assign_experts(routes.experts, table, staging_line, layer.record_lines, fetch_share, streams)

    def _fetch(self, layer: HostLayer) -> None:
        fetch_layer(self._kernels, layer, self._tables[layer.index], self._pool)


def fetch_layer(kernels: Kernels, layer: HostLayer, table: ExpertTable, pool: Tensor) -> None:
    """Memory that is not pinned can be copied only by the host, which must wait to learn what is missing."""
    fetch = kernels.fetch_experts if layer.is_pinned else reference.fetch_experts
    fetch(layer.records, table, pool)
