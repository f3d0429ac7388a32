"""Which models run with which settings, as far as their small files tell."""

from batching.errors import ModelError
from batching.families import read_config
from batching.families.blocks import DecoderConfig
from batching.registry.quantization import check_quantization, quantization_of, rounding_bits
from batching.registry.source import Source
from batching.settings import Loading

_NATIVE_SETTINGS = "embeddings", "kernels", "load_in_4bit", "load_in_8bit", "rope_alpha", "rope_scale"


def check_support(source: Source, settings: Loading) -> DecoderConfig | None:
    """Raises for what cannot be served. None means that transformers must run the model."""
    config, quantized = read_config(source.config), bool(quantization_of(source.config))
    check_quantization(source.config)
    rounding_bits(settings, quantized)
    if config is None:
        through = f"Its architecture, {source.config.get('model_type')!r}, can only run through transformers"
        if quantized:
            raise ModelError(f"{through}, which is given no quantized weights. Download its 16-bit original instead.")
        for name in _NATIVE_SETTINGS:
            if getattr(settings, name) != Loading.model_fields[name].default:
                raise ModelError(f"{through}, where --{name.replace('_', '-')} does not work.")
    return config
