"""Models named by a Hugging Face id."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batching.checkpoint.gguf.files import by_tag, choose_tag
from batching.checkpoint.safetensors.source import weight_files
from batching.errors import BatchingError, ModelError, UnknownModel
from batching.registry.downloads import Check, Downloads, choose_files
from batching.registry.paths import expand

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^\s:@]+))?(?:@([^\s:]+))?")


def is_hub_id(name: str) -> bool:
    """`owner/repo`, then `:TAG` for one of its GGUF models, then `@REVISION`."""
    return _ID.fullmatch(name) is not None and not name.endswith(".gguf")


def is_remote(source: str) -> bool:
    """A folder wins over a Hugging Face id of the same name."""
    return is_hub_id(source) and not expand(source).exists()


def download(name: str) -> Path:
    """Into Hugging Face's own cache, with its progress bars and the user's token. No pickle or code is fetched."""
    with _hub_errors(name) as (repository, tag, revision):
        return _download_gguf(repository, tag, revision) if tag else _download_folder(repository, revision)


def fetch(name: str, downloads: Downloads, check: Check) -> Path:
    """For the registry. Weights that are in Hugging Face's cache already are used there."""
    from huggingface_hub import list_repo_files, model_info, snapshot_download, try_to_load_from_cache

    with _hub_errors(name) as (repository, tag, revision):
        commit = model_info(repository, revision=revision).sha
        small, weights = choose_files(repository, list_repo_files(repository, revision=commit), tag)

        def get(names: list[str], folder: Path | None) -> Path:
            patterns = [glob.escape(each) for each in names]
            return Path(str(snapshot_download(repository, revision=commit, allow_patterns=patterns, local_dir=folder)))

        if all(isinstance(try_to_load_from_cache(repository, each, revision=commit), str) for each in weights):
            snapshot = get(small + weights, None)
            return snapshot if small else snapshot / weights[0]
        return downloads.fetch(repository, str(commit), small, weights, get, check)


@contextmanager
def _hub_errors(name: str) -> Iterator[tuple[str, str, str | None]]:
    """Gives the id's repository, tag and revision, and puts the hub's errors into the user's terms."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    repository, tag, revision = _ID.findall(name)[0]
    try:
        yield repository, tag, revision or None
    except BatchingError:
        raise
    except GatedRepoError:
        raise ModelError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except RepositoryNotFoundError:
        raise UnknownModel(
            f"{repository} is no folder, and Hugging Face has no such model, or it is private. "
            "Register a model with create_model.py."
        ) from None
    except Exception as error:  # its errors share no base class
        raise UnknownModel(f"{name} is no folder, and its download from Hugging Face failed: {error}") from None


def _download_folder(repository: str, revision: str | None) -> Path:
    from huggingface_hub import list_repo_files

    second_copies = ["[!0-9]*/*", "?[!_]*/*", "consolidated*"]  # all subfolders but those such as 1_Pooling
    folder = _snapshot(repository, revision, ["*.json", "*.jinja", "*.safetensors"], second_copies)
    if not weight_files(folder):
        choose_files(repository, list_repo_files(repository, revision=revision), "")  # says what it has instead
    return folder


def _download_gguf(repository: str, tag: str, revision: str | None) -> Path:
    from huggingface_hub import list_repo_files

    try:
        listed = list_repo_files(repository, revision=revision)
    except Exception:  # out of reach, so only the cache can have it
        cache = _snapshot(repository, revision, [])
        cached_names = (path.relative_to(cache).as_posix() for path in cache.rglob("*"))
        if first := choose_tag(by_tag(cached_names), tag):
            return cache / first
        raise
    _, parts = choose_files(repository, listed, tag)
    return _snapshot(repository, revision, [glob.escape(part) for part in parts]) / parts[0]


def _snapshot(repository: str, revision: str | None, allowed: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    return Path(str(snapshot_download(repository, revision=revision, allow_patterns=allowed, ignore_patterns=ignored)))
