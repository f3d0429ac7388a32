"""Loads a network with transformers' `from_pretrained`."""

import threading
from typing import Any

import torch
from transformers.utils import logging

from batching.errors import ModelError

_LOADING = threading.Lock()  # a load changes settings of the whole process, and then puts them back


def load_pretrained(loader: Any, origin: object, path: object, **options: Any) -> Any:
    """Without the progress bar, whose thread would never end. `origin` names the files in errors."""
    with _LOADING:
        hook = logging.set_tqdm_hook(lambda _, given, named: logging.EmptyTqdm(*given, **named))  # type: ignore[no-untyped-call]
        try:
            network, report = loader.from_pretrained(path, use_safetensors=True, output_loading_info=True, **options)
        finally:
            logging.set_tqdm_hook(hook)
    # transformers makes up what is missing. BERT's pooler is never used.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ModelError(f"{origin} has no tensor {missing[0]}.")
    return network.requires_grad_(False)


def build_on_meta_device(loader: Any, config: Any, dtype: torch.dtype) -> Any:
    """The network without weights."""
    with _LOADING, torch.device("meta"):
        return loader.from_config(config, dtype=dtype, trust_remote_code=False)


def copy_out_of_files(network: Any) -> None:
    """Weights of a file's own type are views of its mapping, which rewriting the file would change or cut off."""
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone()
