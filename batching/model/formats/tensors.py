"""A folder's tensors, in torch."""

from pathlib import Path

from torch import Tensor

from batching.registry.tensors import TensorHeaders


class Tensors(TensorHeaders):
    """It maps the tensors that it lists."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "pt")

    def mapped(self, name: str, *shape: int) -> Tensor:
        """A view of the file. A copy of it reads the file, and does not keep the mapping alive."""
        stored = self[name]
        if shape and stored.shape != shape:
            raise stored.mismatch(stored.shape, shape)
        tensor: Tensor = self.read(name)
        return tensor
