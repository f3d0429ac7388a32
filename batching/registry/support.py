"""Which models run with which settings, as far as their small files tell."""

import re
from typing import Any, Literal

from batching.checkpoint.quant.config import check_quantization, quantization_of, rounding_bits
from batching.checkpoint.source import Source
from batching.distributed.tensor.shard import Shard
from batching.errors import ModelError
from batching.layers.specs import DecoderConfig
from batching.models import read_config
from batching.registry.encoder import is_encoder
from batching.settings import Loading

_NATIVE_SETTINGS = (
    *("cache_8bit", "embeddings", "kernels", "load_in_4bit", "load_in_8bit", "rope_alpha", "rope_scale"),
    "tensor_parallel",
)
_NEVER_SPLIT = {
    "transformers": "A model that runs through transformers cannot be split across devices.",
    "fine-tuning": "Fine-tuning does not work on a model that is split across devices. Train on a smaller model, one "
    "of fewer bits, or one with a lower --max-seq-len.",
}


def refuse_split(feature: str) -> ModelError:
    return ModelError(_NEVER_SPLIT[feature])


def parallel_obstacle(settings: Loading, feature: Literal["sleep", "adapters", "training"]) -> str | None:
    return f"--tensor-parallel rules out {feature}" if settings.tensor_parallel > 1 else None


def check_support(source: Source, settings: Loading) -> DecoderConfig | None:
    """Raises for what cannot be served. None means that transformers must run the model."""
    return check_config(source.config, settings)


def check_config(stated: dict[str, Any], settings: Loading) -> DecoderConfig | None:
    config, quantized = None if is_encoder(stated) else read_config(stated), bool(quantization_of(stated))
    check_quantization(stated)
    rounding_bits(settings, quantized)
    if config is None:
        kind = str(stated.get("architectures") or "CausalLM")
        is_known = is_encoder(stated) or re.search("CausalLM|LMHead|ConditionalGeneration", kind)
        if stated.get("is_encoder_decoder") or not is_known:
            raise ModelError(
                f"Its architecture, {stated.get('model_type')!r}, is no causal language model, nor an encoder with "
                "the modules.json of sentence-transformers."
            )
        through = f"Its architecture, {stated.get('model_type')!r}, can only run through transformers"
        if quantized:
            raise ModelError(f"{through}, which is given no quantized weights. Download its 16-bit original instead.")
        for name in _NATIVE_SETTINGS:
            if getattr(settings, name) != Loading.model_fields[name].default:
                raise ModelError(f"{through}, where --{name.replace('_', '-')} does not work.")
    elif settings.tensor_parallel > 1:
        if settings.lora_ranks:
            raise ModelError(f"{parallel_obstacle(settings, 'adapters')}, and so --lora-ranks.")
        if settings.kernels == "exllamav2":
            raise ModelError("--tensor-parallel rules out --kernels exllamav2, which take only whole matrices.")
        Shard(config, settings.tensor_parallel)
    return config
