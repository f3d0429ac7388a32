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
    second_copies = ["*/*", "consolidated*"]
    folder = _snapshot(repository, ["*.json", "*.jinja", "*.safetensors"], second_copies)
    if not weight_files(folder) and (tags := by_tag(_file_names(repository))):
        raise UnknownModel(f"{repository} holds GGUF files. Choose one as {repository}:TAG, from {', '.join(tags)}.")
    return folder


def _download_gguf(repository: str, tag: str) -> Path:
    tags = by_tag(_file_names(repository))
    by_capitals = {each.upper(): first for each, first in tags.items()}
    if not (first := by_capitals.get(tag.upper()) or by_capitals.get(f"UD-{tag.upper()}")):
        choice = f"Its tags are {', '.join(tags)}" if tags else "It has no GGUF model, so name it without a tag"
        raise UnknownModel(f"{repository} has no tag {tag}. {choice}.")
    return _snapshot(repository, [glob.escape(part) for part in part_names(first)]) / first


def _snapshot(repository: str, allowed: list[str], ignored: list[str] | None = None) -> Path:
    import huggingface_hub

    return Path(str(huggingface_hub.snapshot_download(repository, allow_patterns=allowed, ignore_patterns=ignored)))


def _file_names(repository: str) -> list[str]:
    """Those in the cache, when the hub is out of reach."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repository)
    except Exception:
        folder = _snapshot(repository, [])  # fetches nothing, and raises the hub's error unless there is a cache
        if cached := [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]:
            return cached
        raise
