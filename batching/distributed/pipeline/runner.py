"""Runs a step around the devices. It starts and ends on the first, which has the embeddings, head and sampler."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest

import torch

from batching.distributed.pipeline.stage import IntermediateTensors, PipelineStage, hand_over
from batching.runtime.batch_size import BatchSize
from batching.runtime.lora import Adapted
from batching.runtime.native import NativeModel
from batching.runtime.runner import DecoderRunner
from batching.types.memory import Capacity
from batching.types.model import Adapter
from batching.types.step import StepPlan


class PipelineParallelRunner(DecoderRunner):
    """All devices number their pages and states alike, so the scheduler sees one cache."""

    def __init__(self, parts: Sequence[NativeModel], capacity: Capacity) -> None:
        first, *further = parts
        decoder, kernels, device = first.parts
        super().__init__(decoder, capacity, kernels, device, graphs=first.has_graphs)
        pairs = self._images.rope_pairs if self._images else 0
        self._baton, self.legs = (
            IntermediateTensors.empty(self.decoder, capacity.step_tokens, self._device, pairs),
            list[PipelineStage](),
        )
        for part in further:
            with part.device.current():
                self.legs.append(part.leg(capacity, pairs))
        self._stages = [self.stage, *(leg.stage for leg in self.legs)]
        kinds = zip_longest(*(stage.caches.kinds for stage in self._stages), fillvalue=())
        self._kinds = [list(chain(*kind)) for kind in kinds]
        self.asynchronous = all(part.device.tuned for part in parts)
        self.read_adapter = self._read_adapter
        if self.stage.pads_batches:
            largest = BatchSize.largest(capacity), None, False
            self.graphs.largest = largest, partial(self._set_out, *largest)

    def close(self) -> None:
        for leg in self.legs:
            leg.close()
        super().close()

    def _read_adapter(self, adapter: Adapter) -> Callable[[Sequence[int]], None]:
        placers = [stage.adapters.read(adapter) for stage in self._stages]

        def place(slots: Sequence[int]) -> None:
            for each in placers:
                each(slots)

        return place

    def _launch_forward(self, plan: StepPlan, exact: BatchSize, has_images: bool = False) -> None:
        shape, adapted = self.stage.prepare_inputs(plan, exact)
        self._sequences, worthwhile, baton = shape.sequences, self.stage.is_worth_a_graph(shape), self._baton
        self.graphs.run(out := (shape, adapted, has_images), partial(self._set_out, *out), worthwhile)
        for leg in self.legs:
            if plan.work or leg.stage.pads_batches:  # a warm-up is all padding
                with leg.device.current():
                    leg.forward(plan, exact, has_images, baton)
                baton = baton._replace(x=leg.baton.x)
        hand_over(baton.x[: exact.tokens], self._baton.x[: exact.tokens])
        self.graphs.run(back := (shape, plan.reads_states), partial(self._come_back, *back), worthwhile)

    def _set_out(self, shape: BatchSize, adapted: Adapted | None, has_images: bool) -> None:
        given, batch = self._embed(shape, adapted, has_images)
        layer_inputs = self.decoder.inputs_of_layers(given.tokens, given.x, batch, self.kernels)
        x = torch.add(*self.decoder.run(given.x, layer_inputs, batch, self.kernels))
        turned = None if given.rope_positions is None else given.rope_positions.view(shape.tokens, -1)
        for source, target in zip((x, layer_inputs, given.horizons, turned), self._baton, strict=True):
            if source is not None:
                target[: shape.tokens].copy_(source)

    def _come_back(self, shape: BatchSize, keeps_states: bool) -> None:
        x = self._baton.x[: shape.tokens]
        self._finish(self.stage.forward_batch(shape, None), keeps_states, x, torch.zeros_like(x))
