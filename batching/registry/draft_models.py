"""Where the model that --draft-model names lies."""

from pathlib import Path

from batching.registry import hub
from batching.registry.paths import expand, resolve
from batching.settings import NO_DRAFT, ModelSettings


def locate_draft_model(given: str) -> str:
    """Its folder or file, after a download if it is named by a Hugging Face id."""
    if given == NO_DRAFT:
        return given
    return str(resolve(hub.download(given) if hub.is_remote(given) else expand(given)))


def with_draft_model_from(folder: Path, settings: ModelSettings) -> ModelSettings:
    """In a registry entry, a relative path starts at the registry's folder."""
    if not settings.draft_model or settings.draft_model == NO_DRAFT:
        return settings
    return settings.model_copy(update={"draft_model": str(folder / expand(settings.draft_model))})
