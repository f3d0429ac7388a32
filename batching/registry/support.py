"""Which models run with which settings, as far as their small files tell."""

import re
from typing import Any, Literal

from batching.checkpoint.encoder import is_encoder
from batching.checkpoint.quant.config import check_quantization, quantization_of, rounding_bits
from batching.checkpoint.source import Source
from batching.distributed.tensor.shard import Shard
from batching.errors import ModelError, NotDeterministic
from batching.layers.specs import DecoderConfig
from batching.memory.costs import check_cache_type
from batching.models import read_decoder_config
from batching.registry.transformers_types import ENCODERS, LANGUAGE_MODELS, listed_model_types
from batching.settings import NO_DRAFT, Loading

_NATIVE_ONLY_SETTINGS = (
    "cache_4bit",
    "cache_8bit",
    "deterministic",
    "embeddings",
    "expert_cache",
    "kernels",
    "rope_alpha",
    "rope_scale",
    "tensor_parallel",
)
_PIPELINE_PARALLEL_REFUSALS = {
    "transformers": "A model that runs through transformers cannot be split across devices.",
    "fine-tuning": "Fine-tuning does not work on a model that is split across devices. Train on a smaller model, one "
    "of fewer bits, or one with a lower --max-seq-len.",
}


def pipeline_parallel_error(feature: str) -> ModelError:
    """The error for a feature that does not work with pipeline parallelism."""
    return ModelError(_PIPELINE_PARALLEL_REFUSALS[feature])


def tensor_parallel_obstacle(settings: Loading, feature: Literal["sleep", "adapters", "training"]) -> str | None:
    """Why tensor parallelism rules the feature out, or None if it is off."""
    return f"--tensor-parallel rules out {feature}" if settings.tensor_parallel > 1 else None


def check_support(source: Source, settings: Loading) -> DecoderConfig | None:
    """Raises for what cannot be served. None means that transformers must run the model."""
    return check_config(source.config, settings)


def check_config(config: dict[str, Any], settings: Loading) -> DecoderConfig | None:
    """As `check_support`, for a config.json whose weights need not be downloaded yet."""
    decoder = None if is_encoder(config) else read_decoder_config(config)
    is_quantized = bool(quantization_of(config))
    check_quantization(config)
    rounding_bits(settings, is_quantized)  # raises if the settings ask to quantize it again
    if decoder:
        check_cache_type(decoder, settings)
    if decoder is None:
        _check_transformers_fallback(config, settings, is_quantized)
    elif settings.tensor_parallel > 1:
        _check_tensor_parallel(decoder, settings)
    if settings.deterministic and settings.kernels in ("humming", "exllamav2", "torch"):
        raise NotDeterministic(f"the sums of --kernels {settings.kernels} follow the batch")
    return decoder


def _check_transformers_fallback(config: dict[str, Any], settings: Loading, is_quantized: bool) -> None:
    subject = f"Its architecture, {config.get('model_type')!r},"
    classes = str(config.get("architectures") or "CausalLM")
    is_causal_lm = re.search("CausalLM|LMHead|ConditionalGeneration", classes)
    if config.get("is_encoder_decoder") or not (is_encoder(config) or is_causal_lm):
        raise ModelError(
            f"{subject} is no causal language model, nor an encoder with the modules.json of sentence-transformers. "
            "Download a text-generation or a sentence-transformers model instead."
        )
    known_types = listed_model_types(ENCODERS if is_encoder(config) else LANGUAGE_MODELS)
    if known_types and config.get("model_type") not in known_types:
        raise ModelError(
            f"{subject} is no language model of a native family or of the installed transformers, and no repository's "
            "own code is run. Upgrade transformers, or download a model of another family, such as Qwen or Gemma."
        )
    limit = f"{subject} can only run through transformers"
    if settings.draft_model not in (None, NO_DRAFT):
        raise ModelError(f"{limit}, where --draft-model does not work.")
    refused_settings = list(_NATIVE_ONLY_SETTINGS)
    if is_encoder(config):
        if is_quantized:
            raise ModelError(f"{limit}, which takes no quantized encoder. Download its 16-bit original instead.")
        refused_settings += "load_in_4bit", "load_in_8bit"
    for name in refused_settings:
        if getattr(settings, name) != Loading.model_fields[name].default:
            raise ModelError(f"{limit}, where --{name.replace('_', '-')} does not work.")


def _check_tensor_parallel(decoder: DecoderConfig, settings: Loading) -> None:
    if settings.deterministic:
        raise NotDeterministic("the all-reduce of --tensor-parallel orders its sums by the batch's size")
    if settings.lora_ranks:
        raise ModelError(f"{tensor_parallel_obstacle(settings, 'adapters')}, and so --lora-ranks.")
    if settings.kernels == "exllamav2":
        raise ModelError("--tensor-parallel rules out --kernels exllamav2, which take only whole matrices.")
    Shard(decoder, settings.tensor_parallel)  # raises if the model cannot be divided so
