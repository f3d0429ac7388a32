"""Finds a model's vision tower in its files. It reads no weight."""

from functools import lru_cache

from batching.checkpoint.gguf.source import GgufSource
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.models import read_config
from batching.registry.json_file import may_pass
from batching.types.model import ModelKey
from batching.vision.checkpoint.gguf import read_gguf_tower
from batching.vision.checkpoint.safetensors import read_folder_tower
from batching.vision.checkpoint.stored import StoredTower
from batching.vision.spec import TOWERS


class NoVisionTower(ModelError):
    """Why a model's tower cannot be used."""


@lru_cache(maxsize=64)
def find_tower(weights: ModelKey) -> StoredTower | NoVisionTower | None:
    """None for a model that has no tower."""
    source, limit = open_source(weights.path), weights.settings.max_image_tokens
    try:
        if not (found := read_gguf_tower(source) if isinstance(source, GgufSource) else read_folder_tower(source)):
            return None
        config, stated, tensors = found
        decoder = read_config(source.config)
        if decoder is None or config["model_type"] not in TOWERS:
            raise ModelError(f"the vision tower of {config['model_type']} is not one of {', '.join(TOWERS)}")
        if not limit:
            raise ModelError("--max-image-tokens is 0")
        spec = TOWERS[config["model_type"]](config, stated, limit)
        if isinstance(source, GgufSource) and spec.marker not in source.header.metadata["tokenizer.ggml.tokens"]:
            raise ModelError(f"its vocabulary has no {spec.marker}, so the vision tower is another model's")
        return StoredTower.of(spec, config, decoder, tensors)
    except ModelError as error:
        if may_pass(error):  # so it must not be cached
            raise
        return NoVisionTower(str(error).rstrip("."))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        return NoVisionTower(f"the description of its vision tower makes no sense ({error!r})")


def sees_images(weights: ModelKey) -> bool:
    return isinstance(find_tower(weights), StoredTower)
