"""Models named by a Hugging Face id."""

import glob
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from batching.checkpoint.gguf.files import by_tag, choose_tag
from batching.checkpoint.safetensors.source import read_folder_config
from batching.errors import BatchingError, ModelError, UnknownModel
from batching.registry.downloads import Check, Choose, Downloads, check_remote_gguf, choose_files
from batching.registry.hub_file import open_hub_file
from batching.registry.paths import expand

log = logging.getLogger(__name__)

_ID = re.compile(
    r"(?P<host>(?:https?://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?(host)/?)"
    r"(?::latest|:(?P<tag>[^\s:@]+))?(?:@(?P<revision>[^\s:]+))?"
)
_OLLAMA_DEFAULT_TAG = "Q4_K_M"


class _HubId(NamedTuple):
    """A _HubId is a parsed `[hf.co/]owner/repo[:TAG][@REVISION]`."""

    host: str | None
    repository: str
    tag: str | None
    revision: str | None

    def files_among(self, names: list[str], choose: Choose) -> tuple[list[str], list[str]]:
        """The small files and the weights. Model cards give Ollama an id with a host, and may leave out its tag."""
        tag = self.tag or ""
        if self.host and not tag and choose_tag(by_tag(names), _OLLAMA_DEFAULT_TAG):
            tag = _OLLAMA_DEFAULT_TAG
        return choose(self.repository, names, tag)


def is_hub_id(name: str) -> bool:
    """`owner/repo`, then `:TAG` for one of its GGUF models, then `@REVISION`. `hf.co/` may come first."""
    parsed = _ID.fullmatch(name)
    return parsed is not None and bool(parsed["host"] or parsed["tag"] or not name.endswith(".gguf"))


def is_remote(source: str) -> bool:
    """A folder wins over a Hugging Face id of the same name."""
    return is_hub_id(source) and not expand(source).exists()


def without_host(name: str) -> str:
    """`hf.co/owner/repo` as `owner/repo`. Any other name stays as it is."""
    parsed = _ID.fullmatch(name)
    return name.removeprefix(parsed["host"]).rstrip("/") if parsed and parsed["host"] else name


def download(name: str, check: Check | None = None, choose: Choose = choose_files) -> Path:
    """Into Hugging Face's own cache, with its progress bars and the user's token. No pickle or code is fetched."""
    from huggingface_hub import list_repo_files

    with _hub_errors(name) as wanted:
        try:
            names = list_repo_files(wanted.repository, revision=wanted.revision)
        except Exception as error:
            return _find_in_cache(wanted, choose, error)
        small, weights = wanted.files_among(names, choose)
        if check and not _is_cached(wanted, weights):
            if small:
                check(read_folder_config(_snapshot(wanted, small)))
            else:
                check_remote_gguf(weights[0], partial(open_hub_file, wanted.repository, wanted.revision), check)
        return _model_path(_snapshot(wanted, small + weights), small, weights)


def fetch(name: str, downloads: Downloads, check: Check) -> Path:
    """For the registry. Weights that are in Hugging Face's cache already are used there."""
    from huggingface_hub import list_repo_files, model_info

    with _hub_errors(name) as wanted:
        try:
            commit = str(model_info(wanted.repository, revision=wanted.revision).sha)
        except Exception as error:
            return _find_in_cache(wanted, choose_files, error)
        wanted = wanted._replace(revision=commit)
        small, weights = wanted.files_among(list_repo_files(wanted.repository, revision=commit), choose_files)
        if _is_cached(wanted, weights):
            return _model_path(_snapshot(wanted, small + weights), small, weights)
        get = partial(_snapshot, wanted)
        open_file = partial(open_hub_file, wanted.repository, commit)
        return downloads.fetch(wanted.repository, commit, small, weights, get, open_file, check)


@contextmanager
def _hub_errors(name: str) -> Iterator[_HubId]:
    """Parses the id, and puts the hub's errors into the user's terms."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    parsed = _ID.fullmatch(name)
    assert parsed is not None
    wanted = _HubId(**parsed.groupdict())
    try:
        yield wanted
    except BatchingError:
        raise
    except GatedRepoError:
        raise ModelError(
            f"{wanted.repository} is gated. Accept its terms at https://huggingface.co/{wanted.repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except RepositoryNotFoundError:
        raise UnknownModel(
            f"{wanted.repository} is no folder, and Hugging Face has no such model, or it is private. "
            "Register a model with create_model.py."
        ) from None
    except Exception as error:  # its errors share no base class
        raise UnknownModel(f"{name} is no folder, and its download from Hugging Face failed: {error}") from None


def _find_in_cache(wanted: _HubId, choose: Choose, hub_error: Exception) -> Path:
    """For when the hub does not answer. Raises its error unless the cache has the model."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, BatchingError):
        found = snapshot_download(wanted.repository, revision=wanted.revision, allow_patterns=[], local_files_only=True)
        snapshot = Path(str(found))
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        path = _model_path(snapshot, *wanted.files_among(names, choose))
        log.warning("Hugging Face did not list %s, so its files in the cache are used.", wanted.repository)
        return path
    raise hub_error


def _is_cached(wanted: _HubId, names: list[str]) -> bool:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(wanted.repository, name, revision=wanted.revision) for name in names)
    return all(isinstance(path, str) for path in found)


def _snapshot(wanted: _HubId, names: list[str], folder: Path | None = None) -> Path:
    """Downloads these files into `folder`, or into the cache."""
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(name) for name in names]
    found = snapshot_download(wanted.repository, revision=wanted.revision, allow_patterns=patterns, local_dir=folder)
    return Path(str(found))


def _model_path(folder: Path, small: list[str], weights: list[str]) -> Path:
    """Only a GGUF model has no small files."""
    return folder if small else folder / weights[0]
