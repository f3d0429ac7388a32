"""Loads a model onto a device: weights, kernels, then the cache."""

import gc
import logging
from dataclasses import dataclass

import torch

from batching.errors import ModelError
from batching.families import DecoderConfig, read_config
from batching.model.assemble import Assembler
from batching.model.buffers import WeightBuffers
from batching.model.checkpoint import Checkpoint
from batching.model.decoder import Decoder
from batching.model.formats.folder import FolderCheckpoint
from batching.model.gguf.checkpoint import GgufCheckpoint
from batching.model.rope import rope_frequencies
from batching.ops.kernels import TWINS, Kernels, triton_kernels
from batching.ops.products.base import Target
from batching.ops.products.choice import ProductChooser, ProductFailure
from batching.records import PAGE_TOKENS, LoadContext, ModelInfo
from batching.registry.gguf.source import GgufSource
from batching.registry.source import open_source
from batching.runtime.device import Device
from batching.runtime.runner import DecoderRunner, memory_costs
from batching.runtime.trial import Trial
from batching.scheduling.memory import GIB, Ledger, size_cache

log = logging.getLogger(__name__)

_SMALLER_MODEL = "Use a smaller model, or one with fewer bits."


@dataclass(frozen=True, slots=True)
class _Source:
    model: ModelInfo
    config: DecoderConfig
    checkpoint: Checkpoint
    dtype: torch.dtype
    families: list[str]  # of quantized products, best first
    weight_bytes: int  # an estimate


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

    def load(self, model: ModelInfo, context: LoadContext) -> DecoderRunner:
        source, device, settings = self._open(model), self._device, model.weights.settings
        if model.context_tokens > source.config.native_context and settings.rope_alpha == settings.rope_scale == 1:
            log.warning(
                "--max-seq-len is past the %d tokens that %s was trained for. See --rope-alpha and --rope-scale.",
                source.config.native_context,
                model.name,
            )
        Ledger(device.name, context.on_device(device.free_bytes)).grant("weights", source.weight_bytes, _SMALLER_MODEL)
        while True:
            try:
                decoder, kernels = self._load_decoder(source, context)
                break
            except ProductFailure as failure:
                log.warning(
                    "SLOW PATH: %s's quantized products are replaced. %s (see --check)", failure.family, failure
                )
                source.families.remove(failure.family)
            context.on_device(self.release_memory)

        # Measured again, as repacking and libraries take what no estimate knows.
        ledger = Ledger(device.name, context.on_device(device.free_bytes))
        costs = memory_costs(source.config, source.dtype, model.context_tokens)
        capacity = size_cache(model, costs, device.defaults, ledger)
        # The twins of attention and of sampling read tensors on the host, which a graph cannot do.
        graphs = not self._eager and kernels.attend is not TWINS.attend and kernels.sample is not TWINS.sample
        if device.tuned and not graphs and not self._eager:
            log.warning("SLOW PATH: steps run without CUDA graphs, since plain torch stands in for a kernel.")
        runner = context.on_device(
            lambda: DecoderRunner(decoder, source.config, capacity, kernels, device, graphs=graphs)
        )
        if graphs:
            context.on_device(runner.warm_up)
        log.info(
            "%s: %s, a context of %d tokens, up to %d requests at once, a cache of %d tokens (%.2f GiB)",
            model.name,
            str(source.dtype).removeprefix("torch."),
            capacity.context_tokens,
            capacity.rows,
            capacity.pages * PAGE_TOKENS,
            ledger.grants["cache"] / GIB,
        )
        return runner

    def _open(self, model: ModelInfo) -> _Source:
        settings, tuned = model.weights.settings, self._device.tuned
        source = open_source(model.weights.path)
        config = read_config(source.config)
        rope_frequencies(config, settings, model.context_tokens)
        checkpoint = GgufCheckpoint(source) if isinstance(source, GgufSource) else FolderCheckpoint(source)
        formats = checkpoint.formats

        dtype_name: str = settings.dtype
        if dtype_name == "auto" and not tuned:
            dtype_name = "float32"
        elif dtype_name == "auto":
            half = formats or config.stored_dtype == "float16" or self._device.capability < (8, 0)
            dtype_name = "float16" if half else "bfloat16"

        if not tuned and settings.kernels not in ("auto", "torch"):
            raise ModelError(f"--kernels {settings.kernels} needs a CUDA card.")
        # humming would need a thousand kernels for an EXL2 model.
        families = ["widened"] if not tuned else ["triton"] if "exl2" in formats else ["humming", "triton"]
        if settings.kernels != "auto":
            families = [settings.kernels, *(["triton"] if tuned else [])]
        families = list(dict.fromkeys([*families, "torch"]))

        weight_bytes = checkpoint.size_bytes
        if formats and families[0] == "widened":
            attention = 2 * (config.heads + config.kv_heads) * config.head_dim
            layer = config.hidden * (attention + 3 * config.feed_forward)
            weight_bytes = 2 * (len(config.windows) * layer + 2 * config.vocabulary * config.hidden)
        return _Source(model, config, checkpoint, getattr(torch, dtype_name), families, weight_bytes)

    def _load_decoder(self, source: _Source, context: LoadContext) -> tuple[Decoder, Kernels]:
        device, model, settings = self._device, source.model, source.model.weights.settings
        buffers = WeightBuffers(device.torch, source.weight_bytes)
        target = Target(device.torch, source.dtype, device.processors, device.capability, buffers.keep)
        products = ProductChooser(source.families, settings.kernels, target)
        assembler = Assembler(source.checkpoint, source.config, target, products.build, context)
        decoder = assembler.decoder(*rope_frequencies(source.config, settings, model.context_tokens))

        kernels = self._candidate_kernels()
        if kernels is not TWINS:
            trial = Trial(model, decoder, source.config, device)
            trial.compile(kernels, products, context)
            kernels = context.on_device(lambda: trial.examine(kernels, products))
        for family, matrices in products.used.items():
            if family == "widened":
                log.warning("A CPU has no quantized kernels: %d matrices are widened to 16 bits in memory.", matrices)
            elif family == "torch":
                log.warning("SLOW PATH: %d quantized matrices are unpacked by plain torch in every step.", matrices)
            else:
                log.info("%d quantized matrices run on %s's kernels.", matrices, family)
        return decoder, kernels

    def _candidate_kernels(self) -> Kernels:
        if not self._device.tuned:
            return TWINS
        try:
            return triton_kernels(self._device.processors)
        except ImportError as error:
            log.warning("SLOW PATH: plain torch replaces every kernel, as Triton is missing: %s (see --check)", error)
            return TWINS
