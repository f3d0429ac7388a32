"""A model's files, as transformers would describe them, whatever their format."""

from pathlib import Path
from typing import Any, Protocol

from batching.registry.folder import FolderSource


class Source(Protocol):
    """Opening one reads no weight."""

    @property
    def path(self) -> Path: ...

    @property
    def config(self) -> dict[str, Any]:
        """As in config.json, with `quantization_config` if there is one."""


def open_source(path: Path) -> Source:
    return FolderSource(path)
