"""Writes a safetensors file, and raises OSError as any other write does."""

import os
import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str]) -> None:
    """safetensors tells of a full disk only in the words of an error of its own."""
    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:
        match = re.search(r"os error (\d+)", str(error))
        if not match:
            raise
        code = int(match[1])
        raise OSError(code, os.strerror(code), str(file)) from None
