"""Loads a network of transformers with its quantized matrices on our matmuls.

transformers loads all other tensors, and placeholders without memory for the matrices. Their modules are then replaced.
"""

import copy
import gc
import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.quant.config import rounding_bits
from batching.checkpoint.quant.round_to_nearest import RoundedCheckpoint
from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.layers.specs import DecoderConfig, Projections
from batching.layers.weight_buffers import WeightBuffers
from batching.layers.weight_loader import WeightLoader
from batching.memory.transformers_weights import may_be_rounded, transformers_bytes
from batching.ops.cpu.library import unavailable_reason
from batching.ops.matmul.base import MatmulTarget
from batching.ops.matmul.choice import MatmulChooser, MatmulFailure
from batching.runtime.device import Device
from batching.runtime.hf.matrix_modules import Conv1DCheckpoint, MatrixModules, ParameterFinder, find_matrix_modules
from batching.runtime.hf.pretrained import build_on_meta_device, load_pretrained
from batching.runtime.hf.quantized_layers import QuantizedExperts, QuantizedLinear
from batching.runtime.kernel_faults import KernelFaults, matmul_name
from batching.settings import Loading
from batching.types.backend import LoadContext

log = logging.getLogger(__name__)

_NO_DECODER = DecoderConfig(0, 0, (), eps=0.0, tied_head=False, native_context=0, stored_dtype=None)  # only norms ask


def load_quantized(
    auto_class: Any,
    config: Any,
    source: Source,
    settings: Loading,
    dtype: torch.dtype,
    device: Device,
    context: LoadContext,
) -> tuple[Any, int]:
    """The network on the device, and the size of its weights there."""
    meta_network = build_on_meta_device(auto_class, _without_quantization(config), dtype)
    finder = ParameterFinder(meta_network)
    files = Conv1DCheckpoint(source, keeps_all=True)
    checkpoint: Checkpoint = files
    if bits := rounding_bits(settings, quantized=bool(files.formats)):
        modules = _modules_to_round(meta_network, finder, files)
        checkpoint = RoundedCheckpoint(files, bits)
    else:
        modules = find_matrix_modules(meta_network, finder, files, files.quantized_weights)

    tensors = _other_tensors(meta_network, finder, files, modules)
    options = {"config": meta_network.config, "dtype": dtype, "state_dict": tensors}
    network = load_pretrained(type(meta_network), source.path, None, **options)
    tensors.clear()

    matrices = _MatrixLoader(meta_network, modules, checkpoint, settings, dtype, device, context)
    other_bytes = _parameter_bytes(network) - matrices.unquantized_bytes
    expected_bytes = max(0, transformers_bytes(source, settings, dtype.itemsize) - other_bytes)
    replacements, matrix_bytes = matrices.load(expected_bytes)
    for name, module in replacements.items():
        network.set_submodule(name, module)
    context.on_device(partial(network.to, device.torch))
    return network, _parameter_bytes(network) + matrix_bytes


def _without_quantization(config: Any) -> Any:
    """Or transformers would ask for the quantizer's own library."""
    config = copy.deepcopy(config)
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)
    return config


def _modules_to_round(meta_network: Any, finder: ParameterFinder, files: Conv1DCheckpoint) -> MatrixModules:
    """Also tells `files` which of them it holds transposed."""
    weights = [name for name, tensor in files.headers.items() if may_be_rounded(name, tensor)]
    modules = find_matrix_modules(meta_network, finder, files, weights)
    if modules.others:
        example = next(iter(modules.others))
        log.warning("%d matrices of unusual layers, such as %s, are not quantized.", len(modules.others), example)
    files.transposed = frozenset(
        name for name, module in modules.linears.items() if isinstance(meta_network.get_submodule(module), Conv1D)
    )
    return modules._replace(others={})


def _parameter_bytes(network: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in network.parameters())


def _other_tensors(
    meta_network: Any, finder: ParameterFinder, files: SafetensorsCheckpoint, modules: MatrixModules
) -> dict[str, Tensor]:
    """What transformers is to load."""
    tensors = {}
    for name, stored in files.headers.items():
        if not modules.covers(name) and finder.find(stored.name):
            is_dequantized = name.endswith(".weight") and name.removesuffix(".weight") in modules.others
            if not is_dequantized:
                tensors[stored.name] = files.read(name)
    for name, parameter in modules.others.items():
        shape = finder.parameters[parameter.name].shape
        if parameter.is_converted or len(shape) != 2:
            raise ModelError(
                f"transformers rearranges {name} as it loads it, which cannot be done to quantized weights. "
                "Download the model's 16-bit original instead."
            )
        tensors[parameter.name] = files.read(f"{name}.weight", *shape)
    if modules.others:
        example = next(iter(modules.others))
        log.warning("%d matrices of unusual layers, such as %s, are dequantized.", len(modules.others), example)
    for module in *modules.linears.values(), *modules.experts.values():
        for name, meta in meta_network.get_submodule(module).named_parameters(module, recurse=False):
            tensors[name] = torch.zeros((), dtype=meta.dtype).expand(meta.shape)
    return tensors


class _MatrixLoader:
    """A _MatrixLoader makes the modules that replace a network's own, with the best matmuls that pass verification."""

    def __init__(
        self,
        meta_network: Any,
        modules: MatrixModules,
        checkpoint: Checkpoint,
        settings: Loading,
        dtype: torch.dtype,
        device: Device,
        context: LoadContext,
    ) -> None:
        self._originals = {
            name: (module, meta_network.get_submodule(module))
            for name, module in (modules.linears | modules.experts).items()
        }
        self._expert_names = modules.experts
        self._checkpoint = checkpoint
        self._is_precise = settings.dtype == "float32"
        self._dtype = dtype
        self._device = device
        self._context = context
        self._faults = KernelFaults(device)
        self.unquantized_bytes = sum(_parameter_bytes(module) for _, module in self._originals.values())

    def load(self, expected_bytes: int) -> tuple[dict[str, nn.Module], int]:
        """The modules by their names in the network, and their size."""
        if self._device.is_gpu:
            backend = "triton"
            problem = self._faults.reason(matmul_name(backend)) if matmul_name(backend) in self._faults else None
        else:
            backend = "cpu"
            problem = unavailable_reason()
        if not problem:
            try:
                return self._load_with((backend, "torch"), expected_bytes)
            except MatmulFailure as failure:
                problem = str(failure)
            self._context.on_device(gc.collect)  # outside the handler, whose traceback refers to the weights
        log.warning("SLOW PATH: %s's quantized matmuls are replaced by plain torch. %s", backend, problem)
        return self._load_with(("torch",), expected_bytes)

    def _load_with(self, backends: tuple[str, ...], expected_bytes: int) -> tuple[dict[str, nn.Module], int]:
        device = self._device
        buffers = WeightBuffers(device.torch, expected_bytes)
        target = MatmulTarget(
            device.torch,
            self._dtype,
            device.processors,
            device.capability,
            buffers.keep,
            self._is_precise,
            buffers.allocate,
        )
        matmuls = MatmulChooser(backends, "auto", target)
        loader = WeightLoader(self._checkpoint, _NO_DECODER, target, matmuls, self._context)
        replacements: dict[str, nn.Module] = {}
        for name, (module, original) in self._originals.items():
            self._context.report("Loading matrices", len(replacements), len(self._originals))
            load = _load_experts if name in self._expert_names else _load_linear
            replacements[module] = load(loader, name, original)
        self._context.report("Loading matrices", len(replacements), len(self._originals))
        self._context.on_device(partial(self._verify, matmuls))
        for backend, count in matmuls.used.items():
            log.info("%d quantized matrices run on %s's kernels.", count, backend)
        return replacements, buffers.size_bytes

    def _verify(self, matmuls: MatmulChooser) -> None:
        for probe in matmuls.probes.values():
            with self._faults.guard(matmul_name(probe.backend_name)):
                probe.run()
        self._faults.clear_suspects()


def _load_linear(loader: WeightLoader, name: str, original: Any) -> nn.Module:
    outputs, inputs = original.weight.shape[::-1] if isinstance(original, Conv1D) else original.weight.shape
    linear = loader.linear(Projections(inputs, {name: outputs}))
    return QuantizedLinear(name, linear, original, loader.target.device)


def _load_experts(loader: WeightLoader, name: str, original: Any) -> nn.Module:
    count, hidden, width = (original.down_proj.mT if original.is_transposed else original.down_proj).shape
    first = ("gate_proj", "up_proj") if original.has_gate else ("up_proj",)
    up = loader.build_experts(Projections(hidden, {f"{name}.{projection}": width for projection in first}), count, None)
    down = loader.build_experts(Projections(width, {f"{name}.down_proj": hidden}), count, None)
    return QuantizedExperts(up.on_device, down.on_device, original)
