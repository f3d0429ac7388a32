"""The device's slots for LoRA adapters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from batching.errors import ModelError
from batching.layers.decoder import Layers
from batching.layers.linear import ApplyLoRA
from batching.layers.projections import projections
from batching.layers.specs import Projections
from batching.ops.kernels import Kernels
from batching.ops.reference.lora import LoRAMapping, LoRAWeights
from batching.registry.adapters import adapter_stamp
from batching.runtime.device import Device
from batching.types.memory import Capacity
from batching.types.model import SLOT_RANKS, Adapter
from batching.types.step import StepPlan

_Names = tuple[str, ...]  # of the projections that are fused into one linear layer
_SLOT_PADDING = 4  # on a GPU the list of a step's slots is padded to a multiple of this, so that steps share graphs
_NO_ADAPTER = 0  # as a LoRA id. That of an adapter is its first slot plus one.


class ActiveAdapters(NamedTuple):
    """ActiveAdapters say all that a step's LoRA launches depend on."""

    slot_count: int
    layers: frozenset[_Names]


class _LoadedAdapter(NamedTuple):
    """A LoadedAdapter says which slots an adapter is in, and which layers it changes."""

    slots: Sequence[int]
    layers: frozenset[_Names]


class LoRASlots:
    """LoRASlots hold adapters' weights. They never move, so a graph serves whichever adapters they hold."""

    def __init__(self, decoder: Layers, capacity: Capacity, kernels: Kernels, device: Device) -> None:
        self._linears = decoder.linears
        self._dtype = decoder.dtype
        self.kernels = kernels
        self._device = device
        count = capacity.adapter_slots
        self._layers = {tuple(layer.outputs): layer for layer in projections(decoder.config)} if count else {}
        with device.torch:
            self._weights = {names: self._allocate(layer, count, torch.empty) for names, layer in self._layers.items()}
            self._device_row_ids = torch.zeros(capacity.rows + 1, dtype=torch.int32)
            self._active_slots = torch.zeros(2, _padded(count), dtype=torch.int32)  # slots, and their LoRA ids
        self._ids: dict[Adapter, int] = {}
        self._loaded: dict[int, _LoadedAdapter] = {}  # by LoRA id
        self._row_ids: dict[int, int] = {}
        # What `_active_slots` was last filled for.
        self._active_ids: set[int] = set()
        self._active: ActiveAdapters | None = None

    def read(self, adapter: Adapter) -> Callable[[Sequence[int]], None]:
        """Read an adapter on any thread. What this returns copies it into slots, on the device thread."""
        file = safe_open(adapter.path, "pt")
        weights: dict[_Names, LoRAWeights] = {}
        for names, layer in self._layers.items():
            if any(name in adapter.parts for name in names):
                weights[names] = self._read_layer(adapter, layer, file.get_tensor)
        if adapter_stamp(adapter.path.parent) != adapter.stamp:
            raise ModelError("Its files changed while the request waited. Send it again.")
        return partial(self._load, adapter, weights)

    def prepare(self, plan: StepPlan) -> ActiveAdapters | None:
        """Tell the device which adapters the step uses. None if no token has one."""
        if not self._loaded:
            return None
        for admission in plan.admissions:
            adapter = admission.request.adapter
            lora_id = self._ids[adapter] if adapter else _NO_ADAPTER
            self._row_ids[admission.row] = lora_id
            self._device_row_ids[admission.row].fill_(lora_id)
        ids = {self._row_ids.get(work.row, _NO_ADAPTER) for work in plan.work} - {_NO_ADAPTER}
        if not ids:
            return None
        if ids != self._active_ids:
            self._activate(ids)
        return self._active

    def hook(self, active: ActiveAdapters, token_rows: Tensor) -> ApplyLoRA:
        """What the batch's linear layers call to add their adapters' part."""
        token_ids = self._device_row_ids.index_select(0, token_rows)
        choice = LoRAMapping(token_ids, *self._active_slots[:, : active.slot_count])

        def apply_lora(names: _Names, x: Tensor, out: Tensor) -> None:
            if names in active.layers:
                self.kernels.adapt(x, out, self._weights[names], choice, *self._layers[names].outputs.values())

        return apply_lora

    def _activate(self, ids: set[int]) -> None:
        entries = [(slot, lora_id) for lora_id in sorted(ids) for slot in self._loaded[lora_id].slots]
        slot_count = _padded(len(entries)) if self._device.is_gpu else len(entries)
        padding = entries[0][0], -1  # a filled slot, under an id that no token has
        entries += [padding] * (self._active_slots.shape[1] - len(entries))
        self._active_slots.copy_(self._device.stage(np.array(entries, np.int32).T.copy()), non_blocking=True)
        layers = frozenset(names for lora_id in ids for names in self._loaded[lora_id].layers)
        self._active = ActiveAdapters(slot_count, layers)
        self._active_ids = ids

    def _read_layer(self, adapter: Adapter, layer: Projections, read: Callable[[str], Tensor]) -> LoRAWeights:
        weights = self._allocate(layer, adapter.slots, torch.zeros)
        downs = weights.down.unbind(1)
        ups = weights.up.split(list(layer.outputs.values()), 2)
        for name, down, up in zip(layer.outputs, downs, ups, strict=True):
            if part := adapter.parts.get(name):
                _split_across_slots(read(part.down), down)
                _split_across_slots(read(part.up).T.float() * part.scale, up)
        # They would spoil the other adapters' tokens too, as a mask multiplies them by zero.
        if not (weights.down.isfinite().all() and weights.up.isfinite().all()):
            names = ", ".join(name for name in layer.outputs if name in adapter.parts)
            raise ModelError(f"Its {names} holds numbers that are not finite in {self._dtype}.")
        return weights

    def _load(self, adapter: Adapter, weights: dict[_Names, LoRAWeights], slots: Sequence[int]) -> None:
        indices = torch.tensor(slots, device=self._device.torch)
        for names, (down, up) in self._weights.items():
            if names in weights:
                new_down = weights[names].down.to(down.device)
                order = self._linears[names].order
                down.index_copy_(0, indices, new_down if order is None else new_down.index_select(3, order))
                up.index_copy_(0, indices, weights[names].up.to(up.device))
            else:  # another adapter of the step may have this layer
                down.index_fill_(0, indices, 0)
                up.index_fill_(0, indices, 0)
        lora_id = slots[0] + 1
        self._ids = {other: other_id for other, other_id in self._ids.items() if other_id != lora_id}
        self._ids[adapter] = lora_id
        self._loaded[lora_id] = _LoadedAdapter(slots, frozenset(weights))
        self._active_ids = set()

    def _allocate(self, layer: Projections, slots: int, make: Callable[..., Tensor]) -> LoRAWeights:
        return LoRAWeights(
            make(slots, len(layer.outputs), SLOT_RANKS, layer.inputs, dtype=self._dtype),
            make(slots, SLOT_RANKS, sum(layer.outputs.values()), dtype=self._dtype),
        )


def _padded(slot_count: int) -> int:
    return -(-slot_count // _SLOT_PADDING) * _SLOT_PADDING


def _split_across_slots(matrix: Tensor, slots: Tensor) -> None:
    """`matrix` has a row for each rank."""
    for slot, ranks in zip(slots, matrix.split(SLOT_RANKS), strict=False):
        slot[: len(ranks)] = ranks
