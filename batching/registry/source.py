"""A model's files, as transformers would describe them, whatever their format."""

from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer

from batching.registry.folder import FolderSource


class Source(Protocol):
    """Opening one reads no file, and nothing here reads a weight."""

    @property
    def path(self) -> Path: ...

    @property
    def stamp(self) -> int:
        """Changes with the files."""

    @property
    def weight_bytes(self) -> int:
        """As stored."""

    @property
    def config(self) -> dict[str, Any]:
        """As in config.json, with `quantization_config` if there is one. Raises if the files hold no model."""

    @property
    def generation_config(self) -> dict[str, Any]: ...

    @property
    def tokenizer_config(self) -> dict[str, Any]: ...

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name, such as `default` and `tool_use`."""

    def tokenizer(self) -> Tokenizer: ...


def open_source(path: Path) -> Source:
    return FolderSource(path)
