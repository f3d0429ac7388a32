"""Finds a model's vision tower in its files. It reads no weight."""

from functools import lru_cache

from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.source import Source, open_source
from batching.errors import ModelError, is_transient
from batching.models import VISION_LANGUAGE_MODELS, read_decoder_config
from batching.types.model import ModelKey
from batching.vision.checkpoint.gguf import read_gguf_tower
from batching.vision.checkpoint.safetensors import read_folder_tower
from batching.vision.checkpoint.stored import StoredTower


class NoVisionTower(ModelError):
    """A NoVisionTower says why a model's tower cannot be used, so that the model takes only text."""


@lru_cache(maxsize=64)
def find_tower(weights: ModelKey) -> StoredTower | NoVisionTower | None:
    """None for a model that has no tower."""
    source = open_source(weights.path)
    try:
        return _read_tower(source, weights.settings.max_image_tokens)
    except ModelError as error:
        if is_transient(error):  # so it must not be cached
            raise
        return NoVisionTower(str(error).rstrip("."))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        return NoVisionTower(f"the description of its vision tower makes no sense ({error!r})")


def accepts_images(weights: ModelKey) -> bool:
    return isinstance(find_tower(weights), StoredTower)


def _read_tower(source: Source, max_image_tokens: int) -> StoredTower | None:
    files = read_gguf_tower(source) if isinstance(source, GgufSource) else read_folder_tower(source)
    if files is None:
        return None
    decoder = read_decoder_config(source.config)
    model_type = files.config["model_type"]
    builders = {name: model.build_tower for name, model in VISION_LANGUAGE_MODELS.items() if model.build_tower}
    if decoder is None or model_type not in builders:
        raise ModelError(f"the vision tower of {model_type} is not one of {', '.join(builders)}")
    if not max_image_tokens:
        raise ModelError("--max-image-tokens is 0")
    spec = builders[model_type](files.config, files.processor_config, max_image_tokens)
    if isinstance(source, GgufSource) and spec.image_token not in source.header.metadata["tokenizer.ggml.tokens"]:
        raise ModelError(f"its vocabulary has no {spec.image_token}, so the vision tower is another model's")
    return StoredTower.of(spec, files, decoder)
