"""What the server knows of a model before it is loaded."""

from pathlib import Path

from pydantic import ValidationError

from batching.errors import ModelError
from batching.families import outline
from batching.records import ModelInfo, Weights
from batching.registry.source import open_source
from batching.settings import Loading, ModelSettings, Sampling, explain_all

_GENERATION_DEFAULTS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


def describe_model(name: str, path: Path, created: int, *layers: ModelSettings) -> ModelInfo:
    """`layers` of settings, the strongest first, go on top of the model's own."""
    source = open_source(path)
    stamp, config, generation = source.stamp, source.config, source.generation_config
    try:
        own = Sampling.model_validate({field: generation.get(field) for field in _GENERATION_DEFAULTS})
    except ValidationError as error:
        raise ModelError(f"The sampling defaults in {source.path}: {explain_all(error)}") from None
    settings = ModelSettings.layered(*layers, own)

    end_tokens: set[int] = set()
    for given in (config.get("eos_token_id"), generation.get("eos_token_id")):
        end_tokens.update(given if isinstance(given, list) else [] if given is None else [given])
    vocabulary, native_context = outline(config)
    context = settings.max_seq_len or native_context
    if outside := [token for token in settings.logit_bias if not 0 <= token < vocabulary]:
        raise ModelError(f"--logit-bias names token {outside[0]}, but {name} has tokens 0 to {vocabulary - 1}.")
    weights = Weights(source.path, stamp, Loading.model_validate(settings.model_dump()))
    return ModelInfo(name, created, weights, settings, context, vocabulary, frozenset(end_tokens))
