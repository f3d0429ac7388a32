"""The device's slots for adapters. They never move, so a graph serves whichever adapters they hold."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from batching.errors import ModelError
from batching.layers.decoder import Layers
from batching.layers.linear import Adapt
from batching.layers.projections import Projections, projections
from batching.ops.kernels import Kernels
from batching.ops.reference.lora import Choice, Factors
from batching.registry.adapters import adapter_stamp
from batching.runtime.device import Device
from batching.types.memory import Capacity
from batching.types.model import SLOT_RANKS, Adapter
from batching.types.step import StepPlan

_Names = tuple[str, ...]
_LISTED_AT_ONCE = 4  # on a GPU the list of a step's slots is padded, so that steps share graphs


class Adapted(NamedTuple):
    """All that a step's launches depend on."""

    listed: int
    layers: frozenset[_Names]


class _Placed(NamedTuple):
    slots: Sequence[int]
    layers: frozenset[_Names]


class AdapterSlots:
    def __init__(self, decoder: Layers, capacity: Capacity, kernels: Kernels, device: Device) -> None:
        self._linears, self._dtype = decoder.linears, decoder.dtype
        self._kernels, self._device, count = kernels, device, capacity.adapter_slots
        self._layers = {tuple(layer.outputs): layer for layer in projections(decoder.config)} if count else {}
        with device.torch:
            self._factors = {names: self._allocate(layer, count, torch.empty) for names, layer in self._layers.items()}
            self._row_owners = torch.zeros(capacity.rows + 1, dtype=torch.int32)
            self._listed = torch.zeros(2, -(-count // _LISTED_AT_ONCE) * _LISTED_AT_ONCE, dtype=torch.int32)
        self._placed: dict[int, _Placed] = {}  # by owner, which is an adapter's first slot plus one
        self._owners: dict[Adapter, int] = {}
        self._owner_of_row: dict[int, int] = {}
        self._staged: tuple[set[int], Adapted | None] = set(), None

    def read(self, adapter: Adapter) -> Callable[[Sequence[int]], None]:
        file, read = safe_open(adapter.path, "pt"), dict[_Names, Factors]()
        for names, layer in self._layers.items():
            if parts := {name: adapter.parts[name] for name in names if name in adapter.parts}:
                down, up = read[names] = self._allocate(layer, adapter.slots, torch.zeros)
                for name, rows, columns in zip(
                    names, down.unbind(1), up.split([*layer.outputs.values()], 2), strict=True
                ):
                    if part := parts.get(name):
                        _deal(file.get_tensor(part.down), rows)
                        _deal(file.get_tensor(part.up).T.float() * part.scale, columns)
                # They would spoil the other adapters' tokens too, as a mask multiplies them by zero.
                if not (down.isfinite().all() and up.isfinite().all()):
                    raise ModelError(f"Its {', '.join(parts)} holds numbers that are not finite in {self._dtype}.")
        if adapter_stamp(adapter.path.parent) != adapter.stamp:
            raise ModelError("Its files changed while the request waited. Send it again.")
        return lambda slots: self._place(adapter, read, slots)

    def stage(self, plan: StepPlan) -> Adapted | None:
        """None for a step in which no token has an adapter."""
        for admission in plan.admissions if self._placed else ():
            adapter = admission.request.adapter
            owner = self._owner_of_row[admission.row] = self._owners[adapter] if adapter else 0
            self._row_owners[admission.row].fill_(owner)
        owners = {self._owner_of_row.get(work.row, 0) for work in plan.work} - {0} if self._placed else None
        if not owners:
            return None
        if owners != self._staged[0]:
            listed = [(slot, owner) for owner in sorted(owners) for slot in self._placed[owner].slots]
            count = len(listed) + (-len(listed) % _LISTED_AT_ONCE if self._device.tuned else 0)
            listed += [(listed[0][0], -1)] * (self._listed.shape[1] - len(listed))
            self._listed.copy_(self._device.stage(np.array(listed, np.int32).T.copy()), non_blocking=True)
            self._staged = owners, Adapted(count, frozenset().union(*(self._placed[each].layers for each in owners)))
        return self._staged[1]

    def hook(self, adapted: Adapted, token_rows: Tensor) -> Adapt:
        choice = Choice(self._row_owners.index_select(0, token_rows), *self._listed[:, : adapted.listed])

        def adapt(names: _Names, x: Tensor, out: Tensor) -> None:
            if names in adapted.layers:
                self._kernels.adapt(x, out, self._factors[names], choice, *self._layers[names].outputs.values())

        return adapt

    def _place(self, adapter: Adapter, read: dict[_Names, Factors], slots: Sequence[int]) -> None:
        chosen = torch.tensor(slots, device=self._device.torch)
        for names, (down, up) in self._factors.items():
            if names in read:
                given, order = read[names].down.to(down.device), self._linears[names].order
                down.index_copy_(0, chosen, given if order is None else given.index_select(3, order))
                up.index_copy_(0, chosen, read[names].up.to(up.device))
            else:  # another adapter of the step may have this layer
                down.index_fill_(0, chosen, 0)
                up.index_fill_(0, chosen, 0)
        owner, self._staged = slots[0] + 1, (set(), None)
        self._owners = {each: old for each, old in self._owners.items() if old != owner} | {adapter: owner}
        self._placed[owner] = _Placed(slots, frozenset(read))

    def _allocate(self, layer: Projections, slots: int, make: Callable[..., Tensor]) -> Factors:
        return Factors(
            make(slots, len(layer.outputs), SLOT_RANKS, layer.inputs, dtype=self._dtype),
            make(slots, SLOT_RANKS, sum(layer.outputs.values()), dtype=self._dtype),
        )


def _deal(ranks: Tensor, slots: Tensor) -> None:
    for slot, piece in zip(slots, ranks.split(SLOT_RANKS), strict=False):
        slot[: len(piece)] = piece
