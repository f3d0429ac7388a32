"""The routed experts of a model that is too big for its GPU. They stay in host memory, once, for the model's life."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batching.layers.specs import MoESpec
from batching.ops.expert_records import LINE_BYTES, LINE_WORDS, CachedExperts, RecordWriter
from batching.ops.matmul.base import ExpertMatmul
from batching.ops.reference.expert_cache import HostRecords
from batching.ops.reference.moe import Routes
from batching.types.memory import ExpertCosts

log = logging.getLogger(__name__)

# A layer's expert MLPs on the device, from [tokens, hidden] to [slots, hidden].
RunMLPs = Callable[[Tensor, Routes, CachedExperts], Tensor]


class HostMatmul(NamedTuple):
    """A HostMatmul is one of a layer's grouped matmuls, with what the CPU needs to compute it too."""

    on_device: ExpertMatmul
    section: object  # of the records; None if the CPU cannot read it
    bias: Tensor | None


@dataclass(frozen=True, slots=True, eq=False)
class HostLayer:
    """A HostLayer holds the routed experts of one MoE block."""

    index: int  # among those of its device, in the order in which a step visits them
    spec: MoESpec
    records: HostRecords
    is_pinned: bool
    matmuls: Sequence[HostMatmul]

    @property
    def record_lines(self) -> int:
        return self.records.lines.shape[1]


class RunHostExperts(Protocol):
    """This is how a step runs a HostLayer: it brings the routed experts to the device, and calls the MLPs."""

    def __call__(self, layer: HostLayer, x: Tensor, routes: Routes, run_mlps: RunMLPs) -> Tensor: ...


class ComputesMisses(Protocol):
    """This is the CPU, where it computes missing experts sooner than the bus brings them."""

    fetch_share: int  # of the misses, which are fetched all the same
    most_tokens: int  # in a step that it helps with

    def compute(self, layer: HostLayer, x: Tensor, experts: Tensor, out: Tensor) -> None:
        """Queues the work for the slots whose expert is not -1. All these tensors are on the device."""


class HostExperts:
    """HostExperts are all the HostLayers of one device."""

    def __init__(self, layer_count: int, pin: Callable[[Tensor], Tensor], counts: Tensor) -> None:
        self.layers: list[HostLayer] = []
        self.counts = counts  # pinned: a copy of the ExpertTables', which each step makes at its end
        self.cpu: ComputesMisses | None = None
        self._layer_count = layer_count
        self._pin = pin

    @property
    def is_pinned(self) -> bool:
        return all(layer.is_pinned for layer in self.layers)

    def add(self, spec: MoESpec, writer: RecordWriter, matmuls: Sequence[HostMatmul]) -> HostLayer:
        """On the device thread."""
        zeros = torch.zeros((), dtype=torch.int32, device="cpu").expand(spec.count, writer.lines, LINE_WORDS)
        pinned = self._try_to_pin(zeros) if self.is_pinned else None
        lines = zeros.clone() if pinned is None else pinned
        writer.write(lines, range(spec.count))
        layer = HostLayer(len(self.layers), spec, HostRecords(lines), pinned is not None, matmuls)
        self.layers.append(layer)
        return layer

    def measured(self, estimate: ExpertCosts) -> ExpertCosts:
        """With the true sizes of the records."""
        return replace(estimate, record_bytes=tuple(layer.record_lines * LINE_BYTES for layer in self.layers))

    def _try_to_pin(self, tensor: Tensor) -> Tensor | None:
        try:
            return self._pin(tensor)
        except RuntimeError as error:  # WSL pins little
            log.warning(
                "SLOW PATH: steps run without CUDA graphs and wait for each missing expert, as the host could pin the "
                "experts of only %d of %d layers: %s",
                len(self.layers),
                self._layer_count,
                error,
            )
            return None
