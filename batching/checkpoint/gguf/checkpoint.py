"""The tensors of a GGUF model, by name."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batching.checkpoint.gguf.header import GgufTensor
from batching.checkpoint.gguf.layout import View, views_of
from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.mmap import map_bytes
from batching.checkpoint.quant import ggml
from batching.errors import ModelError
from batching.ops.quantized import Matrix, Quantized

_HOST = torch.device("cpu")


class GgufCheckpoint:
    def __init__(self, source: GgufSource) -> None:
        self._path = source.path
        self._views: dict[str, View] = {}
        for name, stored in source.tensors.items():
            if not ggml.decodable(stored.type_name):
                raise ModelError(f"{self._path} holds {stored.type_name}, which cannot be read. Download a Q4_K_M.")
            try:
                self._views.update(views_of(name, stored, source.config))
            except ValueError as error:
                raise ModelError(f"{name} in {stored.path} is damaged: it has {error}.") from None

        types = {stored.type_name for stored in source.tensors.values()}
        self.formats = frozenset({"gguf"} if types & ggml.PACKED else ())

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def read(self, name: str, *shape: int) -> Tensor:
        view = self._view(name)
        tensor = read_dense(view.stored)
        if view.outputs is not None:
            tensor = tensor.index_select(view.axis, view.outputs)
        tensor = view.restore(_in_order(tensor, view.order)).contiguous()
        self._check(name, tuple(tensor.shape), shape or tuple(tensor.shape))
        return tensor

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        return self._stack(f"{name}.weight", (outputs, inputs))

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        decode = self._stack(f"{name}.weight", (count, outputs, inputs))
        return lambda device: [decode(device)]

    def _stack(self, name: str, shape: tuple[int, ...]) -> Callable[[torch.device], Matrix]:
        view = self._view(name)
        self._check(name, (*view.stored.shape[:-2], view.count, view.stored.shape[-1]), shape)
        rows = _rows(view.stored)
        rows = (rows if view.outputs is None else rows.index_select(-2, view.outputs)).flatten(0, -2)

        def decode(device: torch.device) -> Matrix:
            matrix = ggml.decode(view.stored.type_name, rows, shape[-1], device)
            if not isinstance(matrix, Quantized):
                return _in_order(matrix, view.order)
            return matrix if view.order is None else replace(matrix, order=view.order.to(device, torch.int32))

        return decode

    def _view(self, name: str) -> View:
        if name not in self._views:
            raise ModelError(f"{self._path} is not a whole model: it has no tensor for {name}. Download another file.")
        return self._views[name]

    def _check(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise ModelError(f"{name} in {self._path} has shape {found}, but the header implies {expected}.")


def read_dense(stored: GgufTensor) -> Tensor:
    matrix = ggml.decode(stored.type_name, _rows(stored).flatten(0, -2), stored.shape[-1], _HOST)
    return (matrix.dequantize().T if isinstance(matrix, Quantized) else matrix.clone()).reshape(stored.shape)


def _rows(stored: GgufTensor) -> Tensor:
    """[..., outputs, bytes], with a vector as one output."""
    data = map_bytes(stored, spares_page_cache=True)
    if stored.adjacent_nibbles:
        nibbles = data.view(-1, 17)[:, 1:]
        first, second = nibbles[:, :8], nibbles[:, 8:]
        nibbles.copy_(torch.stack([first & 15 | second << 4, first >> 4 | second & 240], -1).flatten(1))
    return data.view(*stored.shape[:-1] or (1,), -1)


def _in_order(dense: Tensor, order: Tensor | None) -> Tensor:
    return dense if order is None else dense[:, order.argsort()]
