"""A single-process, continuous-batching inference server for quantized language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from batching.errors import BatchingError

if TYPE_CHECKING:
    from batching.server.embedded import Server

__all__ = ["BatchingError", "Server", "__version__"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """On first use, since bootstrap.py runs before any dependency is installed."""
    if name != "Server":
        raise AttributeError(f"module 'batching' has no attribute {name!r}")
    return import_module("batching.server.embedded").Server
