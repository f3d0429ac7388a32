"""A model in the native decoder: its weights, and the kernels that passed their trial."""

import gc
import logging
from dataclasses import fields, replace

from torch import Tensor

from batching.distributed.pipeline.stage import PipelineStage
from batching.layers.build import assemble, assemble_layers
from batching.layers.decoder import Decoder, Layers
from batching.layers.specs import MoESpec
from batching.layers.weight_buffers import WeightBuffers
from batching.memory.costs import model_costs
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.kernels import REFERENCE_KERNELS, Kernels, triton_kernels
from batching.ops.matmul.base import Target
from batching.ops.matmul.choice import MatmulChooser, MatmulFailure
from batching.ops.reference.embedding import HostTable
from batching.runtime.device import Device
from batching.runtime.faults import KernelFaults, matmul_name
from batching.runtime.load_plan import LoadPlan
from batching.runtime.runner import DecoderRunner
from batching.runtime.warmup import Warmup
from batching.types.backend import LoadContext
from batching.types.memory import Capacity
from batching.vision.tower import Tower

log = logging.getLogger(__name__)


class NativeModel:
    def __init__(self, load_plan: LoadPlan, device: Device, eager: bool) -> None:
        self.weight_bytes, self.cache_root = load_plan.weight_bytes, load_plan.cache_root
        config, model, item_bytes = load_plan.config, load_plan.model, load_plan.dtype.itemsize
        image_bytes = load_plan.tower.workspace_bytes(item_bytes) if load_plan.tower else 0
        self.costs = model_costs(config, model, item_bytes, image_bytes, min(device.total_bytes, device.limit_bytes))
        self.sleep_obstacle: str | None = None
        self._load_plan, self._device, self._graphs = load_plan, device, not eager
        self._buffers = WeightBuffers(device.torch, 0)
        self._can_pin, self._has_run = True, False

    @property
    def has_host_copy(self) -> bool:
        return bool(self._buffers.host_copy)

    @property
    def parts(self) -> tuple[Decoder, Kernels, Device]:
        """For training, and for the first device of a split."""
        assert isinstance(self._decoder, Decoder)
        return self._decoder, self._kernels, self._device

    @property
    def load_plan(self) -> LoadPlan:
        """Until the load."""
        return self._load_plan

    @property
    def device(self) -> Device:
        return self._device

    @property
    def has_graphs(self) -> bool:
        return self._graphs

    def load(self, context: LoadContext) -> None:
        load_plan, model = self._load_plan, self._load_plan.model
        del self._load_plan  # it holds the files open
        self._faults = KernelFaults(self._device)
        load_plan = self._without_faulted_matmuls(load_plan)
        while True:
            try:
                self._decoder, self._kernels, capturable = self._load_decoder(load_plan, context)
                break
            except MatmulFailure as failure:
                log.warning("SLOW PATH: %s's quantized matmuls are replaced. %s (see --check)", failure.family, failure)
                load_plan = load_plan.without(failure.family)
            self._buffers = WeightBuffers(self._device.torch, 0)
            context.on_device(gc.collect)
            context.on_device(self._device.release_memory)
        log.info("%s computes in %s.", model.name, str(load_plan.dtype).removeprefix("torch."))
        if self._device.tuned:
            self.weight_bytes = self._buffers.size_bytes
            if self._graphs and not capturable:
                log.warning("SLOW PATH: steps run without CUDA graphs, since plain torch stands in for a kernel.")
        self._graphs &= capturable

    def start(self, capacity: Capacity) -> DecoderRunner:
        runner = DecoderRunner(self.parts[0], capacity, self._kernels, self._device, graphs=self._graphs)
        if self._graphs and self._device.tuned and not self._has_run:  # a wake cannot spare the time
            runner.warm_up()
        self._has_run = True
        return runner

    def leg(self, capacity: Capacity, rope_pairs: int) -> PipelineStage:
        """In place of a runner, on a further device of a split."""
        return PipelineStage(
            self._decoder, capacity, self._kernels, self._device, graphs=self._graphs, rope_pairs=rope_pairs
        )

    def sleep(self) -> None:
        if self._device.tuned:  # a CPU's weights are on the host as it is
            self._buffers.sleep(self._to_host)

    def wake(self) -> None:
        if self._device.tuned:
            began = self._device.mark()
            self._buffers.wake()
            elapsed_s = self._device.wait_between(began, self._device.mark())
            log.info(
                "Copied %.2f GB to the device at %.1f GB/s.",
                self.weight_bytes / 1e9,
                self.weight_bytes / 1e9 / elapsed_s,
            )

    def drop_host_copy(self) -> None:
        self._buffers.host_copy = []

    def close(self) -> None:
        self._buffers = WeightBuffers(self._device.torch, 0)
        for name in ("_recipe", "_decoder"):
            vars(self).pop(name, None)

    def _to_host(self, slab: Tensor) -> Tensor:
        if self._can_pin:
            try:
                return self._device.pin(slab)
            except RuntimeError as error:  # WSL pins little
                self._can_pin = False
                log.warning("Waking will be slower, as the host could not pin the weights: %s", error)
        return slab.to("cpu", copy=True)

    def _without_faulted_matmuls(self, load_plan: LoadPlan) -> LoadPlan:
        has_experts = any(isinstance(block, MoESpec) for block in load_plan.config.blocks)
        for family in load_plan.families if load_plan.checkpoint.formats or has_experts else ():
            if family == "torch":  # it takes whatever is left
                break
            if matmul_name(family) in self._faults:
                self._warn_of_fault(f"{family}'s quantized matmuls are replaced", matmul_name(family))
                load_plan = load_plan.without(family)
        return load_plan

    def _without_faulted_kernels(self, kernels: Kernels) -> Kernels:
        for name in (field.name for field in fields(kernels)):
            if name in self._faults:
                self._warn_of_fault(f"the {name} kernel is replaced by plain torch", name)
        return self._faults.sound(kernels)

    def _warn_of_fault(self, consequence: str, kernel: str) -> None:
        log.warning("SLOW PATH: %s. %s %s", consequence, self._faults.reason(kernel), self._faults.remedy(kernel))

    def _load_decoder(self, load_plan: LoadPlan, context: LoadContext) -> tuple[Layers, Kernels, bool]:
        """With the kernels that passed their trial, and whether a graph can hold a step."""
        device, model = self._device, load_plan.model
        buffers = self._buffers = WeightBuffers(device.torch, load_plan.weight_bytes)
        precise = model.weights.settings.dtype == "float32"
        hardware = device.torch, load_plan.dtype, device.processors, device.capability
        target = Target(*hardware, buffers.keep, precise, buffers.allocate)
        matmuls = MatmulChooser(load_plan.families, model.weights.settings.kernels, target)

        def home(table: Tensor, shared: bool) -> Tensor | HostTable:
            if load_plan.tables_on_host and not shared:
                try:
                    return HostTable(device.pin(table))
                except RuntimeError as error:  # WSL pins little
                    log.warning("Embeddings stay on the device, as the host could not pin them: %s", error)
            return buffers.keep(table)

        load = load_plan.loader(load_plan.checkpoint, load_plan.config, target, matmuls, context)
        decoder = (
            assemble(load, load_plan.ropes, home)
            if load_plan.config.has_ends
            else assemble_layers(load, load_plan.ropes)
        )
        if load_plan.tower and isinstance(decoder, Decoder):
            decoder = replace(decoder, tower=Tower(load_plan.tower, target, context))
        if device.tuned and model.weights.settings.kernels == "torch":
            log.warning("SLOW PATH: plain torch replaces every kernel, as --kernels torch asks.")
            kernels = REFERENCE_KERNELS
        else:
            kernels = self._candidate_kernels() if device.tuned or "cpu" in load_plan.families else REFERENCE_KERNELS
        if device.tuned and kernels is not REFERENCE_KERNELS:
            kernels = self._without_faulted_kernels(kernels)
            trial = Warmup(model, decoder, device, self._faults)
            trial.compile(kernels, matmuls, context)
            trial.tune(kernels, matmuls, context)
            kernels = context.on_device(lambda: trial.examine(kernels, matmuls))
        for family, matrices in matmuls.used.items():
            if family == "dequantized":
                log.warning("SLOW PATH: %d quantized matrices are widened to 16 bits in memory.", matrices)
            elif family == "torch":
                log.warning("SLOW PATH: %d quantized matrices are unpacked by plain torch in every step.", matrices)
            else:
                log.info("%d quantized matrices run on %s's kernels.", matrices, family)
        if matmuls.used["exllamav2"]:
            self.sleep_obstacle = "exllamav2's kernels hold the addresses of its weights"
        return (
            decoder,
            kernels,
            matmuls.capturable and (kernels.capturable if device.tuned else kernels is not REFERENCE_KERNELS),
        )

    def _candidate_kernels(self) -> Kernels:
        if not self._device.tuned:
            return cpu_kernels()
        try:
            return triton_kernels(self._device.processors)
        except ImportError as error:
            log.warning("SLOW PATH: plain torch replaces every kernel, as Triton is missing: %s (see --check)", error)
            return REFERENCE_KERNELS
