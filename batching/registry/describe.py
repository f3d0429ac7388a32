"""What the server knows of a model before it is loaded."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from batching.checkpoint.generation_config import GenerationConfig, read_generation
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.models import outline, trained_context
from batching.registry.adapters import describe_adapter
from batching.registry.encoder import encoder_loading, is_encoder, positions
from batching.registry.importers.ollama.values import Imported
from batching.settings import Loading, ModelSettings
from batching.types.model import ModelInfo, ModelKey, Pooling

_NOTHING = Imported()


@dataclass(frozen=True, slots=True)
class _Facts:
    generation: GenerationConfig
    vocabulary: int
    context_tokens: int  # by default
    trained_tokens: int | None  # None if its files do not say
    has_template: bool
    pooling: Pooling | None
    encoder_positions: int | None  # the most that its network takes


def describe_model(
    name: str, path: Path, created: int, *layers: ModelSettings, imported: Imported = _NOTHING
) -> ModelInfo:
    """`layers` of settings, the strongest first, go on top of the imported ones, and those on the model's own.

    The result's `settings` keep the context that was asked for. Its `weights` and `context_tokens` have the served one.
    """
    source = open_source(path)
    stamp = source.stamp
    facts = _read_facts(source.path, stamp)
    generation, vocabulary = facts.generation, facts.vocabulary
    settings = ModelSettings.layered(*layers, imported.settings, generation.sampling)
    if settings.template == "ollama" and not imported.template:
        raise ModelError(f"--template is ollama, but no template was imported for {name}. See --modelfile.")
    if settings.template == "ollama" or not (settings.template or facts.has_template):
        settings = settings.model_copy(update={"template": imported.template})
    if outside := [token for token in settings.logit_bias if not 0 <= token < vocabulary]:
        raise ModelError(f"--logit-bias names token {outside[0]}, but {name} has tokens 0 to {vocabulary - 1}.")

    context = _served_context(settings, facts)
    loading = Loading.model_validate(ModelSettings.layered(*layers).model_dump())
    if loading.max_seq_len:
        loading = loading.model_copy(update={"max_seq_len": context})
    if facts.encoder_positions:
        loading = encoder_loading(loading, context)
    is_imported_context = settings.max_seq_len and not loading.max_seq_len
    weights = ModelKey(source.path, stamp, loading, context if is_imported_context else None)
    turns = tuple((turn.role, turn.content) for turn in imported.messages)
    model = ModelInfo(
        name,
        created,
        weights,
        settings,
        context,
        vocabulary,
        generation.end_tokens,
        turns,
        facts.pooling,
        suppressed_tokens=generation.suppressed_tokens,
    )
    return replace(model, adapter=describe_adapter(Path(settings.lora), weights)) if settings.lora else model


def unmet_settings(model: ModelInfo) -> list[str]:
    """A sentence for each thing that its settings or its files ask for, and that it does not get."""
    facts, asked = _read_facts(model.weights.path, model.weights.stamp), model.settings.max_seq_len
    sentences = []
    if asked and asked > model.context_tokens:
        cut = f"The context of {model.name} is cut from {asked:,} to {model.context_tokens:,} tokens"
        if facts.encoder_positions:
            sentences.append(f"{cut}, the most that its network takes.")
        else:
            reach = "its training reaches with this stretch" if _stretch(model.settings) > 1 else "it was trained for"
            ways = "--rope-scale or --rope-alpha stretches it, and --allow-untrained-context lifts the limit"
            sentences.append(f"{cut}, the most that {reach}. {ways}.")
    if unsupported := ", ".join(facts.generation.unsupported):
        sentences.append(f"The files of {model.name} ask for {unsupported}, which this server does not apply.")
    return sentences


def _served_context(settings: ModelSettings, facts: _Facts) -> int:
    """Too long a context is cut and not refused, since a server's --max-seq-len applies to all its models."""
    context = settings.max_seq_len or facts.context_tokens
    if facts.encoder_positions:
        return min(context, facts.encoder_positions)
    if facts.trained_tokens is None or settings.allow_untrained_context:
        return context
    return math.floor(min(context, facts.trained_tokens * _stretch(settings)))


def _stretch(settings: Loading) -> float:
    """Each flag slows RoPE's slowest frequency by its value."""
    return max(1, settings.rope_scale * settings.rope_alpha)


@lru_cache(maxsize=1024)  # small, unlike the header that they come from
def _read_facts(path: Path, stamp: int) -> _Facts:
    source = open_source(path)
    config = source.config
    (vocabulary, context), embedder = outline(config), config.get("embedder", {})
    limit = positions(config, context) if is_encoder(config) else None
    return _Facts(
        generation=read_generation(source, vocabulary),
        vocabulary=vocabulary,
        context_tokens=min(limit or context, int(embedder.get("max_tokens") or context)),
        trained_tokens=trained_context(config),
        has_template="default" in source.chat_templates,
        pooling=embedder.get("pooling"),
        encoder_positions=limit,
    )
