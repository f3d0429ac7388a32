"""Several stand-in GPUs, and a real CPU after them."""

import dataclasses
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from batching.distributed.pipeline.model import PipelineParallelModel
from batching.ops.kernels import REFERENCE_KERNELS, Kernels
from batching.runtime.backend import TorchBackend
from batching.runtime.native_model import NativeModel
from batching.types.memory import DeviceShare
from tests.support.devices import SmallGPU
from tests.support.families import SLIDING


class NumberedGPU(SmallGPU):
    """As with Triton and CUDA's graphs, its kernels and captures go wrong unless it is the current GPU."""

    chosen = 0

    def __init__(self, index, mib=64):
        super().__init__(mib)
        self.index, self.name, self.label, self.measured = index, f"GPU {index}", f"gpu{index}", False

    @contextmanager
    def current(self):
        before, NumberedGPU.chosen = NumberedGPU.chosen, self.index
        try:
            yield
        finally:
            NumberedGPU.chosen = before

    def free_bytes(self, grants):
        self.measured = True
        return super().free_bytes(grants)

    def capture(self, body):
        return self._launch(super().capture, body)

    def record_event(self):
        return self._launch(super().record_event)

    def kernels(self):
        return Kernels(
            *(partial(self._launch, getattr(REFERENCE_KERNELS, each.name)) for each in dataclasses.fields(Kernels))
        )

    def _launch(self, kernel, *arguments):
        assert NumberedGPU.chosen == self.index
        return kernel(*arguments)


@contextmanager
def references_on_numbered_gpus():
    """These graphs only run their body again, so they can hold any matmul."""
    candidates, load_decoder = NativeModel.candidate_kernels, NativeModel.load_decoder

    def kernels(model):
        return model.device.kernels() if isinstance(model.device, NumberedGPU) else candidates(model)

    def load(model, load_plan, context):
        if not isinstance(model.device, NumberedGPU):
            return load_decoder(model, load_plan, context)
        in_torch = dataclasses.replace(load_plan, matmul_backends=("torch",))
        return load_decoder(model, in_torch, context)._replace(capturable=True)

    with patch.object(NativeModel, "candidate_kernels", kernels), patch.object(NativeModel, "load_decoder", load):
        yield


class CutBackend(TorchBackend):
    """Splits every model before the layers `cuts`, whether it fits or not."""

    def __init__(self, devices, cuts):
        super().__init__(*devices)
        self.devices, self.cuts = devices, cuts

    def open(self, model, room_bytes):
        load_plan, parts, shares = super().open(model, room_bytes).load_plan, [], []
        ends = [0, *self.cuts, len(load_plan.config.layers)]
        for index, (device, layers) in enumerate(zip(self.devices, map(range, ends, ends[1:]), strict=True)):
            own = load_plan.for_device(device, 1 << 40) if index else load_plan
            part = NativeModel(own.for_layers(layers), device, eager=False)
            parts.append(part)
            shares.append(DeviceShare(index, layers, part.weight_bytes, part.costs))
        return PipelineParallelModel(model.name, parts, shares)


BORROWING = "gemma4 with layer inputs and shared caches"
# Each leaves some device without one of the model's kinds of cache.
CUTS = {
    "mistral": ([1, 2], {"num_hidden_layers": 3}),
    "gemma3": ([1, 2], {}),
    "qwen3_5_moe": ([1, 2], {}),
    "gpt_oss": ([1], {}),
    BORROWING: ([1], {"layer_types": [SLIDING, SLIDING, "full_attention", SLIDING, "full_attention"]}),
}
