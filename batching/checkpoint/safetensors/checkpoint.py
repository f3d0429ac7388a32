"""A checkpoint in a folder of safetensors files.

The experts of a MoE block are stored either as a module each, or in stacks that hold a projection of all of them.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from batching.checkpoint.quant.config import (
    SUPPORTED_FORMATS_HINT,
    check_quantization,
    quantization_of,
    quantizes_activations,
)
from batching.checkpoint.quant.formats import GLOBAL_SCALE_PARTS, GROUP_INDEX_PARTS, QuantFormat, candidate_formats
from batching.checkpoint.quant.packing import join_experts
from batching.checkpoint.quant.scaled import expand_to_outputs, unpack_zero_points
from batching.checkpoint.safetensors.tensors import TensorReader
from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.models import has_interleaved_experts
from batching.ops.quantized import Matrix, QuantizedMatrix
from batching.ops.trellis import BLOCK as TRELLIS_BLOCK

log = logging.getLogger(__name__)

Decode = Callable[[torch.device], Matrix]


class _StackSlot(NamedTuple):
    """A _StackSlot says where in a stack of experts one projection lies."""

    stack: str
    position: int
    projections: int  # in that stack


_STACK_SLOTS = {
    "gate_proj": _StackSlot("gate_up_proj", 0, 2),
    "up_proj": _StackSlot("gate_up_proj", 1, 2),
    "down_proj": _StackSlot("down_proj", 0, 1),
}
_FLOAT_DTYPES = "F16", "BF16", "F32", "F64"
_STACKED_FORMATS = "compressed-tensors", "fp8", "int8", "mxfp4", "nvfp4"
# Weights would load without these, and be wrong.
_UNSUPPORTED_PARTS = {"pre_quant_scale": "modelopt's smoothing of inputs", "signs": "EXL3's quantization of embeddings"}


class SafetensorsCheckpoint:
    """A SafetensorsCheckpoint is the `Checkpoint` of a folder of safetensors files, in any mix of formats."""

    def __init__(self, source: Source, keeps_all: bool = False) -> None:
        check_quantization(source.config)
        self._quantization = quantization_of(source.config)
        self._must_note_activations = quantizes_activations(self._quantization)
        self._has_interleaved_experts = has_interleaved_experts(source.config)
        self._tensors = TensorReader(source.path, keeps_all)
        self._module_formats = self._detect_formats()  # of the quantized modules
        self.headers = self._tensors
        self.formats = frozenset(format.name for format in self._module_formats.values())

    @property
    def quantized_weights(self) -> list[str]:
        """For each quantized module, the name of the tensor that holds its weights."""
        return [f"{module}.{format.weights_part}" for module, format in self._module_formats.items()]

    def __contains__(self, name: str) -> bool:
        module, _, part = name.rpartition(".")
        if part == "bias" and _is_experts_projection(module):
            return f"{_stack_name(module)}.bias" in self._tensors or f"{_expert_name(module, 0)}.bias" in self._tensors
        return name in self._tensors or (part == "weight" and module in self._module_formats)

    def read(self, name: str, *shape: int) -> Tensor:
        module, _, part = name.rpartition(".")
        if part == "bias" and _is_experts_projection(module):
            return self._read_expert_biases(module, *shape)
        if part == "weight" and module in self._module_formats:
            return self._read_dequantized(module, *shape)
        return self._tensors.copied(name, *shape)

    def matrix(self, name: str, inputs: int, outputs: int) -> Decode:
        if name not in self._module_formats:
            return _unquantized(self._tensors.mapped(f"{name}.weight", outputs, inputs))
        tensors = {part: self._tensors.copied(f"{name}.{part}") for part in self._parts(name)}
        return self._decoder(name, tensors, inputs, outputs)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        if f"{_stack_name(name)}.weight" in self:
            pieces = [self._read_stack(name, count, inputs, outputs)]
        else:
            modules = [_expert_name(name, index) for index in range(count)]
            groups = groupby(modules, self._stacking_key)
            pieces = [self._stack_experts(list(alike), inputs, outputs) for _, alike in groups]
        return lambda device: join_experts([decode(device) for decode in pieces], outputs)

    def _detect_formats(self) -> dict[str, QuantFormat]:
        formats = candidate_formats(self._quantization)
        weights_parts = {format.weights_part for format in formats}
        found = {}
        for name, stored in self._tensors.items():
            module, _, part = name.rpartition(".")
            if self._quantization and part in _UNSUPPORTED_PARTS:
                problem = (
                    f"{stored.name} in {stored.path} belongs to {_UNSUPPORTED_PARTS[part]}, which is not supported."
                )
                raise ModelError(f"{problem} {SUPPORTED_FORMATS_HINT}")
            if part not in weights_parts:
                continue
            for format in formats:
                if format.matches(module, part, stored.dtype, self._tensors):
                    found[module] = format
                    break
            else:
                if stored.dtype not in _FLOAT_DTYPES:
                    raise ModelError(
                        f"{stored.name} in {stored.path} holds {stored.dtype} values, in a format that is not "
                        f"supported or without their scales. {SUPPORTED_FORMATS_HINT}"
                    )
        return found

    def _parts(self, module: str) -> list[str]:
        """The names of a quantized module's tensors, with the weights first."""
        format = self._module_formats[module]
        optional = [part for part in format.optional if f"{module}.{part}" in self._tensors]
        return [*format.required, *optional]

    def _read_dequantized(self, module: str, outputs: int, inputs: int) -> Tensor:
        matrix = self.matrix(module, inputs, outputs)(torch.device("cpu"))
        assert isinstance(matrix, QuantizedMatrix)
        weight = matrix.dequantize(slice(outputs))
        if matrix.order is not None:
            weight = weight[matrix.order.argsort()]
        return weight.T.contiguous()

    def _read_expert_biases(self, name: str, count: int, outputs: int) -> Tensor:
        stacked = f"{_stack_name(name)}.bias"
        if stacked not in self._tensors:
            return torch.stack([self._read_bias(_expert_name(name, index), outputs) for index in range(count)])
        rows, expert_rows = self._rows_in_stack(name, outputs)
        return self._tensors.copied(stacked, count, expert_rows)[:, rows].clone()

    def _read_bias(self, module: str, outputs: int) -> Tensor:
        is_padded = f"{module}.trellis" in self._tensors
        stored_outputs = outputs + -outputs % TRELLIS_BLOCK if is_padded else outputs
        return self._tensors.copied(f"{module}.bias", stored_outputs)[:outputs]

    def _stacking_key(self, module: str) -> Hashable:
        """Equal for experts that can be decoded as one stack."""
        if module not in self._module_formats:
            return self._tensors[f"{module}.weight"].dtype
        if not self._module_formats[module].decodes_stacks:
            return module
        key: list[Hashable] = []
        for part in self._parts(module):
            stored = self._tensors[f"{module}.{part}"]
            key.append((part, stored.dtype, stored.shape))
            if part in GROUP_INDEX_PARTS:
                key.append(self._tensors.copied(f"{module}.{part}").numpy().tobytes())
        return tuple(key)

    def _stack_experts(self, modules: list[str], inputs: int, outputs: int) -> Decode:
        """Reads experts that are stored as a module each."""
        first = modules[0]
        read = self._tensors.copied
        if first not in self._module_formats:
            return _unquantized(torch.cat([read(f"{module}.weight", outputs, inputs) for module in modules]))
        if len(modules) == 1:
            return self.matrix(first, inputs, outputs)
        tensors = {}
        for part in self._parts(first):
            if part in GROUP_INDEX_PARTS:
                tensors[part] = read(f"{first}.{part}")
            else:
                tensors[part] = torch.stack([read(f"{module}.{part}") for module in modules])
        return self._decoder(first, tensors, inputs, outputs, len(modules))

    def _rows_in_stack(self, name: str, outputs: int) -> tuple[slice, int]:
        """Which of an expert's rows in the stack belong to a projection, and how many rows the expert has."""
        slot = _STACK_SLOTS[name.rpartition(".")[2]]
        if self._has_interleaved_experts:  # the rows of gate and up alternate
            rows = slice(slot.position, None, slot.projections)
        else:
            rows = slice(slot.position * outputs, (slot.position + 1) * outputs)
        return rows, slot.projections * outputs

    def _read_stack(self, name: str, count: int, inputs: int, outputs: int) -> Decode:
        """Reads one projection out of a stored stack of experts."""
        stack = _stack_name(name)
        mapped = self._tensors.mapped
        rows, expert_rows = self._rows_in_stack(name, outputs)
        format = self._module_formats.get(stack)
        is_transposed = self._is_transposed(stack, inputs, expert_rows)
        if format is None:
            if is_transposed:
                weight = mapped(f"{stack}.weight", count, inputs, expert_rows).mT
            else:
                weight = mapped(f"{stack}.weight", count, expert_rows, inputs)
            return _unquantized(_copy(weight[:, rows]).flatten(0, 1))

        if format.name not in (("mxfp4", "nvfp4") if self._has_interleaved_experts else _STACKED_FORMATS):
            raise ModelError(f"{stack}: stacks of experts in {format.name} are not supported. {SUPPORTED_FORMATS_HINT}")
        whole = {part: mapped(f"{stack}.{part}") for part in self._parts(stack)}
        if is_transposed:
            whole = {part: tensor.mT if tensor.dim() == 3 else tensor for part, tensor in whole.items()}
        weights = whole[format.weights_part]
        if weights.dim() < 3 or weights.shape[:2] != (count, expert_rows):
            stored = self._tensors[f"{stack}.{format.weights_part}"]
            raise stored.shape_error(tuple(weights.shape), (count, expert_rows, inputs))

        tensors = {format.weights_part: _copy(weights[:, rows])}
        with _naming_errors(stack):
            for part in self._parts(stack)[1:]:
                tensors[part] = _copy(self._select_rows(part, whole[part], weights, inputs, rows))
        return self._decoder(stack, tensors, inputs, outputs, count)

    def _is_transposed(self, stack: str, inputs: int, expert_rows: int) -> bool:
        """gpt-oss's stacks are [experts, inputs, outputs], unless they are MXFP4. Of others only the shape tells."""
        stored = self._tensors.get(f"{stack}.weight")
        if stored is None:
            return False
        return self._has_interleaved_experts or (inputs != expert_rows and stored.shape[1:] == (inputs, expert_rows))

    def _select_rows(self, part: str, tensor: Tensor, weights: Tensor, inputs: int, rows: slice) -> Tensor:
        """What a stack's scales or zero points hold for those rows of each expert."""
        count, expert_rows = weights.shape[:2]
        if part in GROUP_INDEX_PARTS:
            raise ModelError(f"stacks of experts in act-order are not supported. {SUPPORTED_FORMATS_HINT}")
        if part == "weight_zero_point" and tensor.dtype == torch.int32:
            tensor = unpack_zero_points(tensor, weights.shape[-1] * 32 // inputs, expert_rows)
        if part not in GLOBAL_SCALE_PARTS:
            return expand_to_outputs(tensor, (count, expert_rows), self._quantization)[:, rows]

        # There is one for the whole stack, one for each expert, or one for each projection of each.
        by_expert = tensor.reshape(1, 1) if tensor.numel() == 1 else tensor.reshape(len(tensor), -1)
        if len(by_expert) not in (1, count) or by_expert.shape[1] > 2:
            raise ModelError(f"Global scales of shape {tuple(tensor.shape)} do not fit {count} experts.")
        is_second = rows.start > 0 and by_expert.shape[1] == 2
        return by_expert[:, int(is_second)].expand(count)

    def _decoder(
        self, module: str, tensors: Mapping[str, Tensor], inputs: int, outputs: int, experts: int = 1
    ) -> Decode:
        format = self._module_formats[module]
        if self._must_note_activations:
            self._must_note_activations = False
            log.info("The model's files ask for quantized activations. Only its weights are quantized here.")

        def decode(device: torch.device) -> Matrix:
            on_device = {part: tensor.to(device) for part, tensor in tensors.items()}
            with _naming_errors(module):
                matrix = format.decode(on_device, inputs, self._quantization)
            if matrix.trellis and 0 < matrix.outputs - outputs < TRELLIS_BLOCK:
                matrix = matrix.columns(slice(outputs))
            self._check_shapes(module, matrix, inputs, outputs, experts)
            return matrix

        return decode

    def _check_shapes(self, module: str, matrix: QuantizedMatrix, inputs: int, outputs: int, experts: int) -> None:
        max_padding = 31 if experts == 1 else 0  # EXL2 pads its outputs
        padding = matrix.outputs - experts * outputs
        if matrix.inputs != inputs or not 0 <= padding <= max_padding:
            stored = self._tensors[f"{module}.{self._module_formats[module].weights_part}"]
            raise stored.shape_error((matrix.inputs, matrix.outputs // experts), (inputs, outputs))
        if matrix.blocks or matrix.trellis:  # their decoders check the scales
            return
        for run in matrix.runs:
            expected = math.ceil(run.rows / run.group_size), matrix.outputs
            if any(tensor is not None and tensor.shape != expected for tensor in (run.scales, run.zeros)):
                raise ModelError(f"{module}: its scales or zero points are not the {expected} that its weights imply.")


def _is_experts_projection(name: str) -> bool:
    experts, _, projection = name.rpartition(".")
    return experts.endswith(".experts") and projection in _STACK_SLOTS


def _stack_name(name: str) -> str:
    experts, _, projection = name.rpartition(".")
    return f"{experts}.{_STACK_SLOTS[projection].stack}"


def _expert_name(name: str, index: int) -> str:
    experts, _, projection = name.rpartition(".")
    return f"{experts}.{index}.{projection}"


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _unquantized(weight: Tensor) -> Decode:
    return lambda device: weight


@contextmanager
def _naming_errors(module: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{module}: {error}") from None
