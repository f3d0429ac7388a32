"""A model's files, as transformers would describe them, whatever their format."""

from pathlib import Path
from typing import Any, Protocol

from tokenizers import Tokenizer

from batching.checkpoint.gguf.files import models_among
from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.safetensors.source import SafetensorsSource, weight_files
from batching.errors import ModelError
from batching.files import list_folder
from batching.types.model import ModelKey


class Source(Protocol):
    """A Source gives a model's config, tokenizer and templates. Opening one reads no file, and none reads a weight."""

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


def check_unchanged(weights: ModelKey) -> None:
    """Called after a load. Weights that changed during it would be served, and their KV cached, as the old ones."""
    if open_source(weights.path).stamp != weights.stamp:
        raise ModelError("Its files changed while they were read. Send the request again once they are whole.")


def open_source(path: Path) -> Source:
    """`path` is a folder, or any file of a GGUF model. Safetensors win in a folder that has both."""
    try:
        if not path.is_dir():
            is_gguf = path.exists() or path.suffix == ".gguf"
            return GgufSource(path) if is_gguf else SafetensorsSource(path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}") from None
    if weight_files(path):
        return SafetensorsSource(path)
    gguf_models = models_among(file.name for file in list_folder(path))
    if len(gguf_models) > 1:
        raise ModelError(f"{path} holds several GGUF models. Name one of them: {', '.join(gguf_models)}.")
    return GgufSource(path / gguf_models[0]) if gguf_models else SafetensorsSource(path)
