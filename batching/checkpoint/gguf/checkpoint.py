"""Reads the weights of a GGUF model, by transformers' names and in transformers' layout."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batching.checkpoint.gguf.header import GgufTensor
from batching.checkpoint.gguf.layout import Permutation, TensorView
from batching.checkpoint.gguf.names import INPUT_SCALE
from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.mmap import map_bytes
from batching.checkpoint.quant import ggml
from batching.errors import ModelError
from batching.ops.quantized import Matrix, QuantizedMatrix

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_MXFP4_BLOCK_BYTES = 17  # a scale, and then 32 nibbles


class GgufCheckpoint:
    """A GgufCheckpoint is the Checkpoint of a GGUF model."""

    def __init__(self, source: GgufSource) -> None:
        self._path = source.path
        self._views: dict[str, TensorView] = {}
        for name, view in source.split_tensors():
            stored = view.stored
            if not ggml.decodable(stored.type_name):
                raise ModelError(f"{self._path} holds {stored.type_name}, which cannot be read. Download a Q4_K_M.")
            try:
                self._views[name] = source.architecture.restore(name, view, source.config)
            except ValueError as error:
                raise ModelError(f"{name} in {stored.path} is damaged: it has {error}.") from None

        if any(name.endswith(INPUT_SCALE) for name in source.header.tensors):
            log.info("The model's files ask for quantized activations. Only its weights are quantized here.")
        types = {stored.type_name for stored in source.tensors.values()}
        self.formats = frozenset({"gguf"} if types & ggml.QUANTIZED_TYPES else ())

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def read(self, name: str, *shape: int) -> Tensor:
        view = self._view(name)
        tensor = _select_outputs(read_dense(view.stored), view, view.output_axis)
        if (global_scales := self._read_global_scales(name, view)) is not None:
            tensor = tensor * global_scales.view(*tensor.shape[:-1], -1)
        if view.input_permutation:
            tensor = tensor[:, _indices(view.input_permutation).argsort()]
        if view.transform:
            tensor = view.transform(tensor)
        if shape:
            self._check_shape(name, tuple(tensor.shape), shape)
        return tensor.contiguous()

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        return self._read_matrix(f"{name}.weight", (outputs, inputs))

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        decode = self._read_matrix(f"{name}.weight", (count, outputs, inputs))
        return lambda device: [decode(device)]

    def _read_matrix(self, name: str, shape: tuple[int, ...]) -> Callable[[torch.device], Matrix]:
        """A stack of experts becomes one matrix, with their outputs side by side."""
        view = self._view(name)
        stored = view.stored
        self._check_shape(name, (*stored.shape[:-2], len(view.outputs), stored.shape[-1]), shape)
        rows = _select_outputs(_row_bytes(stored), view, axis=-2).flatten(0, -2)
        global_scales = self._read_global_scales(name, view)

        def decode(device: torch.device) -> Matrix:
            matrix = ggml.decode(stored.type_name, rows, shape[-1], device, global_scales)
            if not view.input_permutation:
                return matrix
            order = _indices(view.input_permutation)
            if isinstance(matrix, QuantizedMatrix):
                return replace(matrix, order=order.to(device, torch.int32))
            return matrix[:, order.argsort()]

        return decode

    def _read_global_scales(self, name: str, view: TensorView) -> Tensor | None:
        """One for each output of each expert."""
        if view.global_scales is None:
            return None
        experts = math.prod(view.stored.shape[:-2])
        self._check_shape(f"The scale of {name}", view.global_scales.shape, (experts,))
        return read_dense(view.global_scales).float().repeat_interleave(len(view.outputs))

    def _view(self, name: str) -> TensorView:
        if name not in self._views:
            raise ModelError(f"{self._path} is not a whole model: it has no tensor for {name}. Download another file.")
        return self._views[name]

    def _check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise ModelError(f"{name} in {self._path} has shape {found}, but the header implies {expected}.")


def read_dense(stored: GgufTensor) -> Tensor:
    """A copy of the tensor on the host, dequantized if need be."""
    rows = _row_bytes(stored).flatten(0, -2)
    matrix = ggml.decode(stored.type_name, rows, stored.shape[-1], _HOST)
    dense = matrix.dequantize().T if isinstance(matrix, QuantizedMatrix) else matrix.clone()
    return dense.reshape(stored.shape)


def _row_bytes(stored: GgufTensor) -> Tensor:
    """[..., outputs, bytes], with a vector as one output."""
    data = map_bytes(stored, spares_page_cache=True)
    if stored.adjacent_nibbles:
        _repack_early_mxfp4(data)
    leading_shape = stored.shape[:-1] or (1,)
    return data.view(*leading_shape, -1)


def _repack_early_mxfp4(data: Tensor) -> None:
    """In place. A byte that held weights 2i and 2i + 1 of its block then holds i and i + 16."""
    nibbles = data.view(-1, _MXFP4_BLOCK_BYTES)[:, 1:]
    first_half = nibbles[:, :8]
    second_half = nibbles[:, 8:]
    even = (first_half & 0x0F) | (second_half << 4)
    odd = (first_half >> 4) | (second_half & 0xF0)
    nibbles.copy_(torch.stack([even, odd], -1).flatten(1))


def _select_outputs(tensor: Tensor, view: TensorView, axis: int) -> Tensor:
    outputs = view.outputs
    is_whole = len(outputs) == view.stored.shape[view.output_axis]
    if is_whole and not view.output_permutation:
        return tensor
    indices = torch.arange(outputs.start, outputs.stop, outputs.step, device=_HOST)
    if view.output_permutation:
        indices = indices[_indices(view.output_permutation)]
    return tensor.index_select(axis, indices)


def _indices(permutation: Permutation) -> Tensor:
    indices = torch.arange(permutation.size, device=_HOST)
    permuted = indices[permutation.skipped :].view(permutation.shape).transpose(1, 2).flatten()
    return torch.cat([indices[: permutation.skipped], permuted])
