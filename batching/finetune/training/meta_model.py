"""transformers' model without weights, and the files that hold them."""

import copy
from typing import Any

import torch
import transformers

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.gguf.checkpoint import GgufCheckpoint
from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.safetensors.checkpoint import FolderCheckpoint
from batching.checkpoint.source import Source
from batching.models import WRAPPERS

_ABOUT_THE_FILES = "quantization_config", "dtype", "torch_dtype", "auto_map"


def open_checkpoint(source: Source) -> Checkpoint:
    return GgufCheckpoint(source) if isinstance(source, GgufSource) else FolderCheckpoint(source)


def meta_network(stated: dict[str, Any], text_only: bool = False) -> Any:
    """A stated dtype would become torch's default for a moment, on all threads, so there is none."""
    stated = copy.deepcopy(stated)
    for part in (stated, *(each for each in stated.values() if isinstance(each, dict))):
        for key in _ABOUT_THE_FILES:
            part.pop(key, None)
    if (rope := stated.get("rope_parameters") or {}).get("rope_type") == "divided":  # GGUF's, in transformers' terms
        divisors, context = rope.pop("divisors"), stated["max_position_embeddings"]
        rope |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "factor": 1.0}
        rope |= {"attention_factor": 1.0, "original_max_position_embeddings": context}
    config = transformers.AutoConfig.for_model(**stated)
    loader: Any = transformers.AutoModelForCausalLM
    if config.model_type in WRAPPERS and text_only:
        tied = getattr(config, "tie_word_embeddings", False)
        config = config.get_text_config()
        config.tie_word_embeddings |= bool(tied)
    elif config.model_type in WRAPPERS:
        loader = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return loader.from_config(config)
