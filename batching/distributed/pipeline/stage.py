"""A further device's part of a step, and what is handed from one device to the next."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from batching.layers.decoder import Layers
from batching.ops.kernels import Kernels
from batching.runtime.batch_size import BatchSize
from batching.runtime.device import Device
from batching.runtime.graphs import Graphs
from batching.runtime.lora import Adapted
from batching.runtime.step_buffers import StepBuffers
from batching.types.memory import Capacity
from batching.types.step import StepPlan


class IntermediateTensors(NamedTuple):
    """One device's buffers for all that layers need of a token. Those that a model has no use for are empty."""

    x: Tensor  # the residual
    layer_inputs: Tensor
    horizons: Tensor
    rope_positions: Tensor

    @classmethod
    def empty(cls, layers: Layers, tokens: int, device: Device, rope_pairs: int = 0) -> "IntermediateTensors":
        config = layers.config
        with device.torch:
            return cls(
                torch.zeros(tokens, config.hidden, dtype=layers.dtype),
                torch.zeros(tokens, len(config.layers), config.layer_input_width, dtype=layers.dtype),
                torch.zeros(tokens, dtype=torch.int32),
                torch.zeros(tokens, rope_pairs, dtype=torch.int32),
            )


def hand_over(source: Tensor, target: Tensor) -> None:
    """torch orders a copy between GPUs after the work of both. Only the CPU has to wait for it."""
    target.copy_(source, non_blocking=not target.is_cpu)


class PipelineStage:
    """Its device must be current while it is made and while it runs."""

    def __init__(
        self, layers: Layers, capacity: Capacity, kernels: Kernels, device: Device, *, graphs: bool, rope_pairs: int = 0
    ) -> None:
        self.device, self.graphs = device, Graphs(device, enabled=graphs)
        self.stage = StepBuffers(layers, capacity, kernels, device, graphs)
        self.baton = IntermediateTensors.empty(layers, capacity.step_tokens, device, rope_pairs)
        self._layers, self.kernels = layers, kernels
        if self.stage.pads_batches:
            largest = BatchSize.largest(capacity), None, False
            self.graphs.largest = largest, partial(self._forward, *largest)

    def forward(self, plan: StepPlan, exact: BatchSize, has_images: bool, given: IntermediateTensors) -> None:
        shape, adapted = self.stage.prepare_inputs(plan, exact)
        for source, target in zip(given, self.baton, strict=True):
            if target.numel() and (has_images or target is not self.baton.horizons):
                hand_over(source[: exact.tokens], target[: exact.tokens])
        self.baton.x[exact.tokens : shape.tokens].zero_()  # or padding would grow from step to step, and overflow
        key = shape, adapted, has_images
        self.graphs.run(key, partial(self._forward, *key), self.stage.is_worth_a_graph(shape))
        self.stage.snapshot_states(plan)

    def close(self) -> None:
        self.device.drop_graphs()
        vars(self).clear()

    def _forward(self, shape: BatchSize, adapted: Adapted | None, has_images: bool) -> None:
        x, layer_inputs, horizons, turned = (each[: shape.tokens] for each in self.baton)
        self.stage.update_page_tables(shape)
        batch = replace(
            self.stage.forward_batch(shape, adapted),
            horizons=horizons if has_images else None,
            rope_positions=turned if turned.numel() else None,
        )
        x.copy_(torch.add(*self._layers.run(x, layer_inputs, batch, self.kernels)))
