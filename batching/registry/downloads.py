"""The folder of a registry's downloads. Each gets its name only once it is whole, and lists what it brought."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from batching.checkpoint.gguf.files import by_tag, choose_tag, heads_among, part_names, projectors_among
from batching.checkpoint.gguf.remote import OpenFile, read_remote_config
from batching.checkpoint.safetensors.source import read_folder_config, read_json
from batching.checkpoint.tekken import TEKKEN_FILE
from batching.errors import BatchingError, ModelError, UnknownModel

log = logging.getLogger(__name__)

Check = Callable[[dict[str, Any]], object]  # given config.json, raises if the weights are not worth fetching
Choose = Callable[[str, list[str], str], tuple[list[str], list[str]]]  # as `choose_files`

_FILE_LIST = ".downloaded"
_TOP_LEVEL = re.compile(r"(?!consolidated|\.)[^/\\:]+\.(json|jinja|safetensors)")  # Mistral publishes a second copy
_MODULE = re.compile(r"\d_\w+/(config\.json|model\.safetensors)")  # of sentence-transformers, such as 1_Pooling


def choose_files(origin: str, names: list[str], tag: str) -> tuple[list[str], list[str]]:
    """The small files and the weights. None is a pickle or code, and no name leads out of a folder."""
    inside = [name for name in names if not re.search(r"^/|(^|/)\.\./|[\\:]", name)]
    tags = by_tag(inside)
    if tag:
        first = choose_tag(tags, tag)
        if not first:
            choice = f"Its tags are {', '.join(tags)}" if tags else "It has no GGUF model, so name it without a tag"
            raise UnknownModel(f"{origin} has no tag {tag}. {choice}.")
        # A head is looked for only beside the model, or one folder up.
        heads = [name for name in heads_among(inside) if PurePosixPath(name).parent in PurePosixPath(first).parents]
        return [], part_names(first) + projectors_among(inside)[:1] + heads[:1]
    wanted = [name for name in names if _TOP_LEVEL.fullmatch(name)]
    weights = [name for name in wanted if name.endswith(".safetensors")]
    if not weights and tags:
        raise UnknownModel(f"{origin} holds GGUF files. Choose one as {origin}:TAG, from {', '.join(tags)}.")
    has_tokenizer = "tokenizer.json" in wanted or TEKKEN_FILE in wanted
    if not (weights and has_tokenizer and "config.json" in wanted):
        raise ModelError(
            f"{origin} lacks config.json, tokenizer.json or .safetensors files; pickles such as .bin are never "
            "fetched. If its widths are branches, as with EXL2, name one with @REVISION."
        )
    small = [name for name in wanted if name not in weights]
    modules = [name for name in names if _MODULE.fullmatch(name)]
    return small + modules, weights


def check_remote_gguf(first_part: str, open_file: OpenFile, check: Check) -> None:
    """A GGUF model has no small files, so its header is fetched and checked."""
    try:
        config = read_remote_config(first_part, open_file)
    except BatchingError:
        raise
    except Exception as error:  # those of the clients share no base class
        log.warning("%s is checked after its download, as its header could not be fetched: %s", first_part, error)
        return
    check(config)


class Downloads:
    """Downloads is the folder beside a registry that holds the models which create_model.py fetched."""

    def __init__(self, registry: Path) -> None:
        self.folder = registry.resolve().with_suffix(".downloads").resolve()

    def fetch(
        self,
        origin: str,
        version: str,
        small: list[str],
        weights: list[str],
        get: Callable[..., object],
        open_file: OpenFile,
        check: Check,
    ) -> Path:
        """`get(names, folder)` is called again after an interruption, and may keep the files that it had finished."""
        digest = hashlib.sha256(repr((origin, version, weights)).encode()).hexdigest()[:12]
        whole = self.folder / "-".join([*re.findall(r"\w[\w.-]*", origin)[-2:], digest])
        partial = whole.with_name(f"{whole.name}.partial")
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{whole}.lock"):
            if not all((whole / name).exists() for name in small + weights):
                with suppress(FileNotFoundError):
                    whole.rename(partial)  # to fetch only what is missing
                if small:
                    get(small, partial)
                    try:
                        check(read_folder_config(partial))
                    except ModelError:
                        _delete(partial, small)
                        raise
                elif weights[0].lower().endswith(".gguf"):
                    check_remote_gguf(weights[0], open_file, check)
                get(weights, partial)
                (partial / _FILE_LIST).write_text(json.dumps({"files": small + weights}))
                partial.rename(whole)
        return whole if small else whole / weights[0]

    def holding(self, path: Path) -> Path | None:
        """The download that `path` is part of."""
        inside = (each for each in (path.resolve(), *path.resolve().parents) if each.parent == self.folder)
        return next((each for each in inside if (each / _FILE_LIST).exists()), None)

    def delete(self, download: Path) -> None:
        _delete(download, [*read_json(download / _FILE_LIST)["files"], _FILE_LIST])


def _delete(folder: Path, names: list[str]) -> None:
    shutil.rmtree(folder / ".cache" / "huggingface", ignore_errors=True)  # that client's notes on these files
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for each in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):  # what the user added stays
            each.rmdir()
