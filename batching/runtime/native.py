"""A model in the native decoder: its weights, and the kernels that passed their trial."""

import gc
import logging
from dataclasses import fields, replace

from torch import Tensor

from batching.distributed.pipeline.stage import Leg
from batching.layers.build import assemble, assemble_layers
from batching.layers.decoder import Decoder, Layers
from batching.layers.specs import ExpertsSpec
from batching.layers.weight_buffers import WeightBuffers
from batching.memory.costs import model_costs
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.kernels import TWINS, Kernels, triton_kernels
from batching.ops.matmul.base import Target
from batching.ops.matmul.choice import ProductChooser, ProductFailure
from batching.ops.reference.embedding import HostTable
from batching.runtime.device import Device
from batching.runtime.faults import KernelFaults, matmul_name
from batching.runtime.load_plan import Recipe
from batching.runtime.runner import DecoderRunner
from batching.runtime.warmup import Trial
from batching.types.backend import LoadContext
from batching.types.memory import Capacity
from batching.vision.tower import Tower

log = logging.getLogger(__name__)


class NativeModel:
    def __init__(self, recipe: Recipe, device: Device, eager: bool) -> None:
        self.weight_bytes, self.cache_root = recipe.weight_bytes, recipe.cache_root
        config, model, item_bytes = recipe.config, recipe.model, recipe.dtype.itemsize
        image_bytes = recipe.tower.workspace_bytes(item_bytes) if recipe.tower else 0
        self.costs = model_costs(config, model, item_bytes, image_bytes, min(device.total_bytes, device.limit_bytes))
        self.sleep_obstacle: str | None = None
        self._recipe, self._device, self._graphs = recipe, device, not eager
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
    def recipe(self) -> Recipe:
        """Until the load."""
        return self._recipe

    @property
    def device(self) -> Device:
        return self._device

    @property
    def has_graphs(self) -> bool:
        return self._graphs

    def load(self, context: LoadContext) -> None:
        recipe, model = self._recipe, self._recipe.model
        del self._recipe  # it holds the files open
        self._faults = KernelFaults(self._device)
        recipe = self._without_faulted_products(recipe)
        while True:
            try:
                self._decoder, self._kernels, capturable = self._load_decoder(recipe, context)
                break
            except ProductFailure as failure:
                log.warning(
                    "SLOW PATH: %s's quantized products are replaced. %s (see --check)", failure.family, failure
                )
                recipe = recipe.without(failure.family)
            self._buffers = WeightBuffers(self._device.torch, 0)
            context.on_device(gc.collect)
            context.on_device(self._device.release_memory)
        log.info("%s computes in %s.", model.name, str(recipe.dtype).removeprefix("torch."))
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

    def leg(self, capacity: Capacity, rope_pairs: int) -> Leg:
        """In place of a runner, on a further device of a split."""
        return Leg(self._decoder, capacity, self._kernels, self._device, graphs=self._graphs, rope_pairs=rope_pairs)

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

    def _without_faulted_products(self, recipe: Recipe) -> Recipe:
        has_experts = any(isinstance(block, ExpertsSpec) for block in recipe.config.blocks)
        for family in recipe.families if recipe.checkpoint.formats or has_experts else ():
            if family == "torch":  # it takes whatever is left
                break
            if matmul_name(family) in self._faults:
                self._warn_of_fault(f"{family}'s quantized products are replaced", matmul_name(family))
                recipe = recipe.without(family)
        return recipe

    def _without_faulted_kernels(self, kernels: Kernels) -> Kernels:
        for name in (field.name for field in fields(kernels)):
            if name in self._faults:
                self._warn_of_fault(f"the {name} kernel is replaced by plain torch", name)
        return self._faults.sound(kernels)

    def _warn_of_fault(self, consequence: str, kernel: str) -> None:
        log.warning("SLOW PATH: %s. %s %s", consequence, self._faults.reason(kernel), self._faults.remedy(kernel))

    def _load_decoder(self, recipe: Recipe, context: LoadContext) -> tuple[Layers, Kernels, bool]:
        """With the kernels that passed their trial, and whether a graph can hold a step."""
        device, model = self._device, recipe.model
        buffers = self._buffers = WeightBuffers(device.torch, recipe.weight_bytes)
        precise = model.weights.settings.dtype == "float32"
        hardware = device.torch, recipe.dtype, device.processors, device.capability
        target = Target(*hardware, buffers.keep, precise, buffers.allocate)
        products = ProductChooser(recipe.families, model.weights.settings.kernels, target)

        def home(table: Tensor, shared: bool) -> Tensor | HostTable:
            if recipe.tables_on_host and not shared:
                try:
                    return HostTable(device.pin(table))
                except RuntimeError as error:  # WSL pins little
                    log.warning("Embeddings stay on the device, as the host could not pin them: %s", error)
            return buffers.keep(table)

        load = recipe.loader(recipe.checkpoint, recipe.config, target, products, context)
        decoder = assemble(load, recipe.ropes, home) if recipe.config.has_ends else assemble_layers(load, recipe.ropes)
        if recipe.tower and isinstance(decoder, Decoder):
            decoder = replace(decoder, tower=Tower(recipe.tower, target, context))
        if device.tuned and model.weights.settings.kernels == "torch":
            log.warning("SLOW PATH: plain torch replaces every kernel, as --kernels torch asks.")
            kernels = TWINS
        else:
            kernels = self._candidate_kernels() if device.tuned or "cpu" in recipe.families else TWINS
        if device.tuned and kernels is not TWINS:
            kernels = self._without_faulted_kernels(kernels)
            trial = Trial(model, decoder, device, self._faults)
            trial.compile(kernels, products, context)
            trial.tune(kernels, products, context)
            kernels = context.on_device(lambda: trial.examine(kernels, products))
        for family, matrices in products.used.items():
            if family == "widened":
                log.warning("SLOW PATH: %d quantized matrices are widened to 16 bits in memory.", matrices)
            elif family == "torch":
                log.warning("SLOW PATH: %d quantized matrices are unpacked by plain torch in every step.", matrices)
            else:
                log.info("%d quantized matrices run on %s's kernels.", matrices, family)
        if products.used["exllamav2"]:
            self.sleep_obstacle = "exllamav2's kernels hold the addresses of its weights"
        return decoder, kernels, products.capturable and (kernels.capturable if device.tuned else kernels is not TWINS)

    def _candidate_kernels(self) -> Kernels:
        if not self._device.tuned:
            return cpu_kernels()
        try:
            return triton_kernels(self._device.processors)
        except ImportError as error:
            log.warning("SLOW PATH: plain torch replaces every kernel, as Triton is missing: %s (see --check)", error)
            return TWINS
