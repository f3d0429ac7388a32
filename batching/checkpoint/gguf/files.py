"""What the names of GGUF files say: which are models, which belong together, and how each is quantized."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path, PurePosixPath

_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
# Hidden files, vision towers, calibration data and draft layers, which lie beside models.
_COMPANION = re.compile(r"^\.|mmproj|^imatrix|\.imatrix\.gguf$|^mtp-", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)\w*", re.IGNORECASE)
_SETTLED_S = 2  # a change sooner after another may leave a folder's date as it is


def model_name(file_name: str) -> str:
    return _ENDING.sub("", file_name)


def without_tag(file_name: str) -> str:
    return _TAG.sub("", model_name(file_name)).lower()


def part_names(name: str) -> list[str]:
    """All files of the model, in order, given any of them."""
    ending = _ENDING.search(name)
    if not ending or not ending[1]:
        return [name]
    return [f"{model_name(name)}-{part + 1:05}-of-{ending[1]}{name[-5:]}" for part in range(int(ending[1]))] or [name]


def parts(path: Path) -> list[Path]:
    """A link with a name of its own may lead to a part, which in Hugging Face's cache is a link to a nameless blob."""
    step = path
    while (names := part_names(step.name)) == [step.name]:
        if not (step.is_symlink() and step.exists()):
            return [path]
        step = step.parent / step.readlink()
    return [step.with_name(name) for name in names]


def projectors_among(names: Iterable[str]) -> list[str]:
    """The vision towers, with those in 16 bits first."""
    found = (name for name in names if re.fullmatch(r"(?!\.).*mmproj.*\.gguf", PurePosixPath(name).name, re.IGNORECASE))
    return sorted(found, key=lambda name: ("f16" not in name.lower(), name))


def projectors_beside(path: Path) -> list[Path]:
    """Publishers put a model of several parts into a folder named by its tag, and leave the tower outside."""
    folders = path.parents[: 2 if _TAG.fullmatch(path.parent.name) else 1]
    return [folder / name for folder in folders for name in _projectors_in(folder)]


def _projectors_in(folder: Path) -> tuple[str, ...]:
    """Listing the folder for each of its models would take the square of their number."""
    try:
        status = folder.stat()
    except OSError:
        return ()
    is_settled = time.time() - status.st_ctime > _SETTLED_S
    return (_listed_projectors if is_settled else _listed_projectors.__wrapped__)(folder, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _listed_projectors(folder: Path, changed_ns: int) -> tuple[str, ...]:
    return tuple(projectors_among(each.name for each in folder.glob("*")))


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each."""
    found = (name for name in names if _ENDING.search(name) and not _COMPANION.search(PurePosixPath(name).name))
    return sorted({part_names(name)[0] for name in found})


def by_tag(names: Iterable[str]) -> dict[str, str]:
    """Each model's first file, under its quantization, or under its whole name where that would be ambiguous."""
    tags = {name: [model_name(name), *_TAG.findall(name)][-1] for name in models_among(names)}
    uses = Counter(tag.upper() for tag in tags.values())
    return {tag if uses[tag.upper()] == 1 else name[: -len(".gguf")]: name for name, tag in tags.items()}


def choose_tag(tags: dict[str, str], tag: str) -> str | None:
    by_capitals = {each.upper(): first for each, first in tags.items()}
    return by_capitals.get(tag.upper()) or by_capitals.get(f"UD-{tag.upper()}")
