"""transformers' model on the meta device, and the checkpoint that holds its weights."""

import copy
from typing import Any

import torch
import transformers

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.gguf.checkpoint import GgufCheckpoint
from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.source import Source
from batching.models import VISION_LANGUAGE_MODELS

# These describe the files. A stated dtype would become torch's default for a moment, on all threads.
_STORAGE_KEYS = "quantization_config", "dtype", "torch_dtype", "auto_map"


def open_checkpoint(source: Source) -> Checkpoint:
    return GgufCheckpoint(source) if isinstance(source, GgufSource) else SafetensorsCheckpoint(source)


def build_meta_model(config_json: dict[str, Any], text_only: bool = False) -> Any:
    config = _transformers_config(config_json)
    model_class: Any = transformers.AutoModelForCausalLM
    is_multimodal = config.model_type in VISION_LANGUAGE_MODELS
    if is_multimodal and text_only:
        is_tied = bool(getattr(config, "tie_word_embeddings", False))
        config = config.get_text_config()
        config.tie_word_embeddings |= is_tied
    elif is_multimodal:
        model_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return model_class.from_config(config)


def _transformers_config(config_json: dict[str, Any]) -> Any:
    fields = copy.deepcopy(config_json)
    subconfigs = [value for value in fields.values() if isinstance(value, dict)]
    for config in (fields, *subconfigs):
        for key in _STORAGE_KEYS:
            config.pop(key, None)
    rope = fields.get("rope_parameters") or {}
    if rope.get("rope_type") == "divided":  # GGUF's, which transformers can express as LongRoPE
        divisors = rope.pop("divisors")
        rope.update(
            rope_type="longrope",
            short_factor=divisors,
            long_factor=divisors,
            factor=1.0,
            attention_factor=1.0,
            original_max_position_embeddings=fields["max_position_embeddings"],
        )
    return transformers.AutoConfig.for_model(**fields)
