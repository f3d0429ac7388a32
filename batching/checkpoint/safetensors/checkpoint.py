"""A checkpoint in a folder of safetensors files."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor

from batching.checkpoint.quant.config import INSTEAD, check_quantization, quantization_of, quantizes_activations
from batching.checkpoint.quant.formats import SHARED, QuantFormat, candidates
from batching.checkpoint.quant.packing import joined
from batching.checkpoint.quant.scaled import by_output
from batching.checkpoint.safetensors.tensors import Tensors
from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.ops.quantized import Matrix

log = logging.getLogger(__name__)

Decode = Callable[[torch.device], Matrix]
_PLAIN_TYPES = "F16", "BF16", "F32", "F64"
# The stack that holds a projection of all experts, its place among that stack's projections, and their count.
_STACKS = {"gate_proj": ("gate_up_proj", 0, 2), "up_proj": ("gate_up_proj", 1, 2), "down_proj": ("down_proj", 0, 1)}


class FolderCheckpoint:
    def __init__(self, source: Source) -> None:
        check_quantization(source.config)
        self._quantization = quantization_of(source.config)
        self._note_activations = quantizes_activations(self._quantization)
        self._gpt_oss = source.config.get("model_type") == "gpt_oss"
        self.headers = self._tensors = Tensors(source.path)
        self._formats = dict(self._find_formats())
        self.formats = frozenset(format.name for format in self._formats.values())

    def __contains__(self, name: str) -> bool:
        layer, _, part = name.rpartition(".")
        if part == "bias" and _is_experts(layer):
            return any(f"{each}.bias" in self._tensors for each in (_stack(layer), _expert(layer, 0)))
        return name in self._tensors or (part == "weight" and layer in self._formats)

    def read(self, name: str, *shape: int) -> Tensor:
        layer, _, part = name.rpartition(".")
        if part == "bias" and _is_experts(layer):
            count, outputs = shape
            if f"{_stack(layer)}.bias" not in self._tensors:
                return torch.stack([self.read(f"{_expert(layer, index)}.bias", outputs) for index in range(count)])
            rows, height = self._rows_in_stack(layer, outputs)
            return self._tensors.copied(f"{_stack(layer)}.bias", count, height)[:, rows].clone()
        if part == "weight" and layer in self._formats:
            outputs, inputs = shape
            matrix = self.matrix(layer, inputs, outputs)(torch.device("cpu"))
            assert not isinstance(matrix, Tensor)
            rows_in_order = slice(None) if matrix.order is None else matrix.order.argsort()
            return matrix.dequantize(slice(outputs))[rows_in_order].T.contiguous()
        return self._tensors.copied(name, *shape)

    def matrix(self, name: str, inputs: int, outputs: int) -> Decode:
        if name not in self._formats:
            return _plain(self._tensors.mapped(f"{name}.weight", outputs, inputs))
        tensors = {part: self._tensors.copied(f"{name}.{part}") for part in self._parts(name)}
        return self._decoder(name, tensors, inputs, outputs)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        if f"{_stack(name)}.weight" in self:
            pieces = [self._from_stack(name, count, inputs, outputs)]
        else:
            alike = groupby((_expert(name, index) for index in range(count)), self._kind)
            pieces = [self._together(list(layers), inputs, outputs) for _, layers in alike]
        return lambda device: joined([decode(device) for decode in pieces], outputs)

    def _find_formats(self) -> Iterator[tuple[str, QuantFormat]]:
        formats = candidates(self._quantization)
        weights = {format.required[0] for format in formats}
        for name, stored in self._tensors.items():
            layer, _, part = name.rpartition(".")
            if part not in weights:
                continue
            for format in formats:
                marked = part != "weight" or f"{layer}.{format.required[1]}" in self._tensors
                if format.required[0] == part and format.dtype in (None, stored.dtype) and marked:
                    yield layer, format
                    break
            else:
                if stored.dtype not in _PLAIN_TYPES:
                    cause = f"{stored.name} in {stored.path} holds {stored.dtype} values"
                    raise ModelError(f"{cause}, in a format that is not supported or without their scales. {INSTEAD}")

    def _parts(self, layer: str) -> list[str]:
        format = self._formats[layer]
        return [*format.required, *(part for part in format.optional if f"{layer}.{part}" in self._tensors)]

    def _kind(self, layer: str) -> Hashable:
        """Equal for experts that can be decoded as one stack."""
        if layer not in self._formats:
            return self._tensors[f"{layer}.weight"].dtype
        if not self._formats[layer].stacks:
            return layer
        stored = {part: self._tensors[f"{layer}.{part}"] for part in self._parts(layer)}
        shared = (self._tensors.copied(f"{layer}.{part}").numpy().tobytes() for part in SHARED if part in stored)
        return *((part, each.dtype, each.shape) for part, each in stored.items()), *shared

    def _together(self, layers: list[str], inputs: int, outputs: int) -> Decode:
        first, copied = layers[0], self._tensors.copied
        if first not in self._formats:
            return _plain(torch.cat([copied(f"{layer}.weight", outputs, inputs) for layer in layers]))
        if len(layers) == 1:
            return self.matrix(first, inputs, outputs)
        tensors = {
            part: copied(f"{first}.{part}")
            if part in SHARED
            else torch.stack([copied(f"{layer}.{part}") for layer in layers])
            for part in self._parts(first)
        }
        return self._decoder(first, tensors, inputs, outputs, len(layers))

    def _rows_in_stack(self, name: str, outputs: int) -> tuple[slice, int]:
        """Which of an expert's rows in the stack belong to a projection, and how many rows it has."""
        _, place, count = _STACKS[name.rpartition(".")[2]]
        rows = slice(place, None, count) if self._gpt_oss else slice(place * outputs, (place + 1) * outputs)
        return rows, count * outputs

    def _from_stack(self, name: str, count: int, inputs: int, outputs: int) -> Decode:
        stack, mapped = _stack(name), self._tensors.mapped
        rows, height = self._rows_in_stack(name, outputs)
        if (format := self._formats.get(stack)) is None:
            if self._gpt_oss:
                return _plain(_copy(mapped(f"{stack}.weight", count, inputs, height).mT[:, rows]).flatten(0, 1))
            return _plain(_copy(mapped(f"{stack}.weight", count, height, inputs)[:, rows]).flatten(0, 1))

        if format.name != "mxfp4" and (self._gpt_oss or format.name not in ("fp8", "int8")):
            raise ModelError(f"{stack}: stacks of experts in {format.name} are not supported. {INSTEAD}")
        weights, *grids = self._parts(stack)
        if (stored := self._tensors[f"{stack}.{weights}"]).shape[:2] != (count, height):
            raise stored.mismatch(stored.shape, (count, height, inputs))
        with _naming(stack):
            tensors = {
                part: by_output(mapped(f"{stack}.{part}"), (count, height), self._quantization) for part in grids
            }
        tensors[weights] = mapped(f"{stack}.{weights}")
        return self._decoder(stack, {part: _copy(t[:, rows]) for part, t in tensors.items()}, inputs, outputs, count)

    def _decoder(self, layer: str, tensors: Mapping[str, Tensor], inputs: int, outputs: int, count: int = 1) -> Decode:
        format = self._formats[layer]
        if self._note_activations:
            self._note_activations = False
            log.info("The model's files ask for quantized activations. Only its weights are quantized here.")

        def decode(device: torch.device) -> Matrix:
            with _naming(layer):
                matrix = format.decode({part: t.to(device) for part, t in tensors.items()}, inputs, self._quantization)
            padding = 32 if count == 1 else 1  # EXL2 pads its outputs
            if matrix.inputs != inputs or not 0 <= matrix.outputs - count * outputs < padding:
                found = matrix.inputs, matrix.outputs // count
                raise self._tensors[f"{layer}.{format.required[0]}"].mismatch(found, (inputs, outputs))
            for run in matrix.runs:
                grid = -(-run.rows // run.group_size), matrix.outputs
                if any(each is not None and each.shape != grid for each in (run.scales, run.zeros)):
                    raise ModelError(f"{layer}: its scales or zero points are not the {grid} that its weights imply.")
            return matrix

        return decode


def _is_experts(name: str) -> bool:
    block, _, projection = name.rpartition(".")
    return block.endswith(".experts") and projection in _STACKS


def _stack(name: str) -> str:
    block, _, projection = name.rpartition(".")
    return f"{block}.{_STACKS[projection][0]}"


def _expert(name: str, index: int) -> str:
    block, _, projection = name.rpartition(".")
    return f"{block}.{index}.{projection}"


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _plain(weight: Tensor) -> Decode:
    return lambda device: weight


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{layer}: {error}") from None
