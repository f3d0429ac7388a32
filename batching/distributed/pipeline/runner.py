"""The model runner of a pipeline-parallel model."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest

import torch

from batching.distributed.pipeline.stage import IntermediateTensors, PipelineStage, copy_across_devices
from batching.runtime.batch_size import BatchSize
from batching.runtime.native_model import NativeModel
from batching.runtime.runner import DecoderRunner
from batching.runtime.step_buffers import GraphKey
from batching.types.memory import Capacity
from batching.types.model import Adapter
from batching.types.step import StepPlan


class PipelineParallelRunner(DecoderRunner):
    """A PipelineParallelRunner runs the first device's layers itself, and then each further stage in turn.

    A step ends on the first device again, which has the LM head and the sampler. All devices number their pages and
    states alike, so the scheduler sees one KV cache.
    """

    def __init__(self, models: Sequence[NativeModel], capacity: Capacity) -> None:
        first, *further = models
        decoder, kernels, device = first.parts
        super().__init__(decoder, capacity, kernels, device, graphs=first.has_graphs)
        self.asynchronous = all(model.device.is_gpu for model in models)
        rope_pairs = self._images.rope_pairs if self._images else 0
        self._activations = IntermediateTensors.allocate(decoder, capacity.step_tokens, device, rope_pairs)
        self.stages: list[PipelineStage] = []  # after the first
        for model in further:
            with model.device.current():
                self.stages.append(model.start_pipeline_stage(capacity, rope_pairs))
        self._all_buffers = [self.buffers, *(stage.buffers for stage in self.stages)]
        # A device without recurrent layers lacks the last kind.
        by_kind = zip_longest(*(buffers.caches.kinds for buffers in self._all_buffers), fillvalue=())
        self._cache_kinds = [list(chain(*by_device)) for by_device in by_kind]

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
        super().close()

    def read_adapter(self, adapter: Adapter) -> Callable[[Sequence[int]], None]:
        loaders = [buffers.adapters.read(adapter) for buffers in self._all_buffers]

        def load_on_all_devices(slots: Sequence[int]) -> None:
            for load in loaders:
                load(slots)

        return load_on_all_devices

    def _launch_forward(self, plan: StepPlan, unpadded: BatchSize, has_images: bool = False) -> None:
        size, adapters = self.buffers.prepare_inputs(plan, unpadded)
        self._logit_rows = size.sequences
        worth_capturing = self.buffers.is_worth_a_graph(size)
        key = GraphKey(size, adapters, has_images)
        self.graphs.run(key, partial(self._run_model, key), worth_capturing)

        activations = self._activations
        for stage in self.stages:
            if plan.work or stage.buffers.pads_batches:  # a dummy run is all padding
                with stage.device.current():
                    stage.forward(plan, unpadded, has_images, activations)
                activations = activations._replace(hidden_states=stage.activations.hidden_states)
        tokens = unpadded.tokens
        copy_across_devices(activations.hidden_states[:tokens], self._activations.hidden_states[:tokens])

        head_key = size, plan.needs_hidden_states
        self.graphs.run(head_key, partial(self._run_lm_head, *head_key), worth_capturing)

    def _run_model(self, key: GraphKey) -> None:
        """The body of the first graph: the embeddings and this device's layers."""
        embeddings, layer_inputs, batch = self._embed(key)
        x, residual = self.decoder.run(embeddings, layer_inputs, batch, self.kernels)
        tokens = key.size.tokens
        rope_positions = None if batch.rope_positions is None else batch.rope_positions.view(tokens, -1)
        outputs = x + residual, layer_inputs, batch.horizons, rope_positions
        for output, buffer in zip(outputs, self._activations, strict=True):
            if output is not None:
                buffer[:tokens].copy_(output)

    def _run_lm_head(self, size: BatchSize, keeps_hidden_states: bool) -> None:
        """The body of the last graph."""
        x = self._activations.hidden_states[: size.tokens]
        batch = self.buffers.forward_batch(size, adapters=None)
        self._compute_logits(x, torch.zeros_like(x), batch, keeps_hidden_states)
