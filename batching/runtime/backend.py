"""Loads a model onto a device: weights, kernels, then the cache."""

import gc
import logging
from collections.abc import Callable
from functools import partial

from torch import Tensor

from batching.model.assemble import assemble
from batching.model.buffers import WeightBuffers
from batching.model.decoder import Decoder
from batching.model.weights import WeightLoader
from batching.ops.kernels import TWINS, Kernels, triton_kernels
from batching.ops.lookup import HostTable
from batching.ops.products.base import Target
from batching.ops.products.choice import ProductChooser, ProductFailure
from batching.records import PAGE_TOKENS, LoadContext, ModelInfo, Runner
from batching.registry.source import open_source
from batching.registry.support import check_support
from batching.runtime.device import Device
from batching.runtime.recipe import Recipe, make_recipe
from batching.runtime.runner import DecoderRunner
from batching.runtime.trial import Trial
from batching.scheduling.costs import decoder_costs
from batching.scheduling.memory import Ledger, size_cache

log = logging.getLogger(__name__)


class TorchBackend:
    def __init__(self, device: Device, *, eager: bool = False) -> None:
        self._device = device
        self._eager = eager

    def enter_thread(self) -> None:
        self._device.enter_thread()

    def release_memory(self) -> None:
        gc.collect()
        self._device.release_memory()

    def inspect(self, model: ModelInfo) -> None:
        self._open(model)

    def load(self, model: ModelInfo, context: LoadContext) -> Runner:
        runner = self._open(model)(context)
        capacity = runner.capacity
        log.info(
            "%s: a context of %d tokens, up to %d requests at once, a cache of %d tokens",
            *(model.name, capacity.context_tokens, capacity.rows, capacity.pages * PAGE_TOKENS),
        )
        return runner

    def _open(self, model: ModelInfo) -> Callable[[LoadContext], Runner]:
        source = open_source(model.weights.path)
        if config := check_support(source, model.weights.settings):
            return partial(self._load_native, make_recipe(model, source, config, self._device))
        from batching.runtime.fallback import Fallback  # transformers takes seconds to import

        return Fallback(model, source, self._device).load

    def _load_native(self, recipe: Recipe, context: LoadContext) -> DecoderRunner:
        device, model, settings = self._device, recipe.model, recipe.model.weights.settings
        if model.context_tokens > recipe.config.native_context and settings.rope_alpha == settings.rope_scale == 1:
            log.warning(
                "--max-seq-len is past the %d tokens that %s was trained for. See --rope-alpha and --rope-scale.",
                *(recipe.config.native_context, model.name),
            )
        ledger = Ledger(device.name, context.on_device(device.free_bytes))
        recipe = recipe.fitted(device, ledger.free_bytes)
        ledger.grant("weights", recipe.weight_bytes, "Use a smaller model, or one with fewer bits.")
        while True:
            try:
                decoder, kernels, capturable = self._load_decoder(recipe, context)
                break
            except ProductFailure as failure:
                log.warning(
                    "SLOW PATH: %s's quantized products are replaced. %s (see --check)", failure.family, failure
                )
                recipe = recipe.without(failure.family)
            context.on_device(self.release_memory)

        # Repacking and libraries take what no estimate knows.
        ledger.correct("weights", context.on_device(device.free_bytes))
        costs = decoder_costs(recipe.config, recipe.dtype.itemsize, model.context_tokens)
        capacity = size_cache(model, costs, device.defaults, ledger)
        log.info("%s computes in %s. Memory: %s", model.name, str(recipe.dtype).removeprefix("torch."), ledger)
        graphs = capturable and not self._eager
        if device.tuned and not graphs and not self._eager:
            log.warning("SLOW PATH: steps run without CUDA graphs, since plain torch stands in for a kernel.")
        runner = context.on_device(lambda: DecoderRunner(decoder, capacity, kernels, device, graphs=graphs))
        if graphs:
            context.on_device(runner.warm_up)
        return runner

    def _load_decoder(self, recipe: Recipe, context: LoadContext) -> tuple[Decoder, Kernels, bool]:
        """With the kernels that passed their trial, and whether a graph can hold a step."""
        device, model = self._device, recipe.model
        buffers = WeightBuffers(device.torch, recipe.weight_bytes)
        target = Target(device.torch, recipe.dtype, device.processors, device.capability, buffers.keep)
        products = ProductChooser(recipe.families, model.weights.settings.kernels, target)

        def home(table: Tensor, shared: bool) -> Tensor | HostTable:
            if recipe.tables_on_host and not shared:
                try:
                    return HostTable(device.pin(table))
                except RuntimeError as error:  # WSL pins little
                    log.warning("Embeddings stay on the device, as the host could not pin them: %s", error)
            return buffers.keep(table)

        decoder = assemble(
            WeightLoader(recipe.checkpoint, recipe.config, target, products, context), recipe.ropes, home
        )
        kernels = self._candidate_kernels()
        if kernels is not TWINS:
            trial = Trial(model, decoder, device)
            trial.compile(kernels, products, context)
            kernels = context.on_device(lambda: trial.examine(kernels, products))
        for family, matrices in products.used.items():
            if family == "widened":
                log.warning("A CPU has no quantized kernels: %d matrices are widened to 16 bits in memory.", matrices)
            elif family == "torch":
                log.warning("SLOW PATH: %d quantized matrices are unpacked by plain torch in every step.", matrices)
            else:
                log.info("%d quantized matrices run on %s's kernels.", matrices, family)
        return decoder, kernels, kernels.capturable and products.capturable

    def _candidate_kernels(self) -> Kernels:
        if not self._device.tuned:
            return TWINS
        try:
            return triton_kernels(self._device.processors)
        except ImportError as error:
            log.warning("SLOW PATH: plain torch replaces every kernel, as Triton is missing: %s (see --check)", error)
            return TWINS
