"""Lets the CPU compute the experts that a decode step misses, on a machine where that beats fetching them.

The work is a host function in the GPU's stream, between two small copies, so a CUDA graph holds it too. It replays a
recording of C calls, and so needs no Python.
"""

import logging
import mmap
from collections.abc import Callable
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from batching.layers.host_experts import HostExperts, HostLayer
from batching.ops.cpu.calls import record_native
from batching.ops.cpu.experts import RecordMatmul, can_read
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.cpu.library import unavailable_reason
from batching.ops.expert_records import LINE_BYTES, LINE_WORDS, CachedExperts
from batching.ops.kernel_verifier import require_agreement
from batching.ops.kernels import Kernels
from batching.ops.reference.activation import gate_and_up
from batching.ops.reference.expert_cache import ALL_MISSES, ExpertTable
from batching.ops.reference.moe import Routes
from batching.runtime.device import Device
from batching.runtime.expert_cache import fetch_layer

log = logging.getLogger(__name__)

_TIMED_MISSES = 2  # about as many as a layer has in a decode step


class CpuExperts:
    """CpuExperts compute whole expert MLPs from their records in host memory."""

    most_tokens = 8  # a larger step shares experts among its tokens, which favours a fetch

    def __init__(self, host: HostExperts, hidden: int, device: Device) -> None:
        self.fetch_share = ALL_MISSES
        self._device = device
        top_k = host.layers[0].spec.top_k
        # One layer is done before the next begins, so all share these.
        self._inputs = device.stage(np.zeros((self.most_tokens, hidden), np.float32))
        self._experts = device.stage(np.zeros((self.most_tokens, top_k), np.int32))
        self._outputs = device.stage(np.zeros((self.most_tokens * top_k, hidden), np.float32))

        kernels = cpu_kernels()
        pool: list[mmap.mmap] = []
        self._matmuls = []  # the recordings have only their addresses
        self._recordings = {}
        for layer in host.layers:
            gate_up, down = (RecordMatmul(layer.records.lines, each.section, each.bias) for each in layer.matmuls)
            self._matmuls += [gate_up, down]
            for tokens in range(1, self.most_tokens + 1):
                body = partial(self._run_mlps, layer, gate_up, down, kernels, tokens)
                self._recordings[layer.index, tokens] = record_native(body, pool)

    def compute(self, layer: HostLayer, x: Tensor, experts: Tensor, out: Tensor) -> None:
        tokens = len(x)
        self._inputs[:tokens].copy_(x, non_blocking=True)
        self._experts[:tokens].copy_(experts, non_blocking=True)
        self._device.call_on_host(self._recordings[layer.index, tokens])
        out.copy_(self._outputs[: len(out)], non_blocking=True)

    def _run_mlps(
        self, layer: HostLayer, gate_up: RecordMatmul, down: RecordMatmul, kernels: Kernels, tokens: int
    ) -> None:
        experts = self._experts[:tokens]
        gate, up = gate_and_up(gate_up(self._inputs[:tokens], experts), layer.spec.activation)
        activated = kernels.activate(gate, up, layer.spec.activation, None)
        down(activated, experts, out=self._outputs[: experts.numel()])


class _Trial:
    """A _Trial has one token miss a few experts of one layer, and handles them in either way."""

    def __init__(self, layer: HostLayer, x: Tensor, pool: Tensor, kernels: Kernels, cpu: CpuExperts) -> None:
        spec = layer.spec
        misses = min(_TIMED_MISSES, spec.top_k)
        chosen = [spec.count - 1 - rank if rank < misses else -1 for rank in range(spec.top_k)]
        experts = torch.tensor([chosen], dtype=torch.int32, device=x.device)
        self._routes = Routes(experts, torch.ones_like(experts, dtype=torch.float32))
        table = ExpertTable.filled(spec.count, 0, 0, layer.record_lines, experts.new_zeros(3, dtype=torch.int64))
        kernels.assign_experts(experts, table, 0, layer.record_lines, ALL_MISSES, False)

        self.misses = misses
        self._layer = layer
        self._x = x
        self._cached = CachedExperts(pool, table.starts)
        self._activate = kernels.activate
        self._cpu_outputs = x.new_empty(spec.top_k, x.shape[1], dtype=torch.float32)
        self.fetch = partial(fetch_layer, kernels, layer, table, pool)
        self.compute_on_cpu = partial(cpu.compute, layer, x.float(), experts, self._cpu_outputs)

    def verify(self) -> None:
        self.fetch()
        gate_up, down = (each.on_device for each in self._layer.matmuls)
        gate, up = gate_and_up(gate_up(self._x, self._routes, self._cached), self._layer.spec.activation)
        expected = down(self._activate(gate, up, self._layer.spec.activation, None), self._routes, self._cached)
        self.compute_on_cpu()
        require_agreement(self._cpu_outputs[: self.misses], expected[: self.misses])


def cpu_if_faster(
    host: HostExperts, hidden: int, dtype: torch.dtype, kernels: Kernels, device: Device
) -> CpuExperts | None:
    """Times both ways of handling a miss. None means that every miss is to be fetched."""
    if not all(can_read(matmul.section) for layer in host.layers for matmul in layer.matmuls):
        log.info("Every missing expert is fetched, as the CPU's kernels cannot read their format.")
        return None
    if reason := unavailable_reason():
        log.info("Every missing expert is fetched. %s", reason)
        return None

    x = torch.randn(1, hidden, generator=torch.Generator().manual_seed(0)).to(device.torch, dtype)
    record_lines = [layer.record_lines for layer in host.layers]
    pool = device.empty_words(_TIMED_MISSES * max(record_lines), LINE_WORDS)
    try:
        cpu = CpuExperts(host, hidden, device)
        trials = [_Trial(layer, x, pool, kernels, cpu) for layer in host.layers]
        for trial in trials:
            trial.verify()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("SLOW PATH: every missing expert is fetched, as the CPU's kernel failed its check: %s", error)
        return None

    fetch_s = _time_in_turn(device, [trial.fetch for trial in trials]) / trials[0].misses
    cpu_s = _time_in_turn(device, [trial.compute_on_cpu for trial in trials]) / trials[0].misses
    size_mb = record_lines[0] * LINE_BYTES / 1e6
    measured = f"A missing expert of {size_mb:.1f} MB takes {fetch_s * 1e6:.0f} µs to fetch, and {cpu_s * 1e6:.0f} µs"
    if cpu_s >= fetch_s:
        log.info("%s on the CPU, so all are fetched.", measured)
        return None
    # Both then end together. Some must be fetched in any case, or the cache would never change.
    cpu.fetch_share = max(ALL_MISSES // 8, round(ALL_MISSES * cpu_s / (cpu_s + fetch_s)))
    log.info("%s on the CPU, which computes %.0f%% of them.", measured, 100 - 100 * cpu.fetch_share / ALL_MISSES)
    return cpu


def _time_in_turn(device: Device, jobs: list[Callable[[], None]]) -> float:
    """Each run takes another layer's, so that no processor has it in its cache."""
    turns = cycle(jobs)
    return device.time(lambda: next(turns)())
