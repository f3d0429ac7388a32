"""Models named by a Hugging Face id."""

import glob
import re
from pathlib import Path

from batching.errors import BatchingError, ModelError, UnknownModel
from batching.registry.folder import weight_files
from batching.registry.gguf.files import by_tag, part_names


def is_hub_id(name: str) -> bool:
    """`owner/repo`, or `owner/repo:TAG` for one of its GGUF models."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[^\s:]+)?", name) is not None and not name.endswith(".gguf")


def download(name: str) -> Path:
    """Into Hugging Face's own cache, with its progress bars and the user's token. No pickle or code is fetched."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    repository, _, tag = name.partition(":")
    try:
        return _download_gguf(repository, tag) if tag else _download_folder(repository)
    except BatchingError:
        raise
    except GatedRepoError:
        raise ModelError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # its errors share no base class
        found = (
            "has no such model, or it is private" if isinstance(error, RepositoryNotFoundError) else f"says: {error}"
        )
        raise UnknownModel(
            f"{repository} is neither registered nor a folder, and Hugging Face {found}. "
            "Register a model with create_model.py."
        ) from None


def _download_folder(repository: str) -> Path:
    from huggingface_hub import list_repo_files

    second_copies = ["*/*", "consolidated*"]
    folder = _snapshot(repository, ["*.json", "*.jinja", "*.safetensors"], second_copies)
    if not weight_files(folder) and (tags := by_tag(list_repo_files(repository))):
        raise UnknownModel(f"{repository} holds GGUF files. Choose one as {repository}:TAG, from {', '.join(tags)}.")
    return folder


def _download_gguf(repository: str, tag: str) -> Path:
    from huggingface_hub import list_repo_files

    try:
        tags = by_tag(list_repo_files(repository))
    except Exception:  # out of reach, so only the cache can have it
        cache = _snapshot(repository, [])
        if first := _choose(by_tag(path.relative_to(cache).as_posix() for path in cache.rglob("*")), tag):
            return cache / first
        raise
    if not (first := _choose(tags, tag)):
        choice = f"Its tags are {', '.join(tags)}" if tags else "It has no GGUF model, so name it without a tag"
        raise UnknownModel(f"{repository} has no tag {tag}. {choice}.")
    return _snapshot(repository, [glob.escape(part) for part in part_names(first)]) / first


def _choose(tags: dict[str, str], tag: str) -> str | None:
    by_capitals = {each.upper(): first for each, first in tags.items()}
    return by_capitals.get(tag.upper()) or by_capitals.get(f"UD-{tag.upper()}")


def _snapshot(repository: str, allowed: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    return Path(str(snapshot_download(repository, allow_patterns=allowed, ignore_patterns=ignored)))
