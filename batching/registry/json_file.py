"""Files that people edit by hand. What is wrong in one is reported with its line."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from pydantic import ValidationError

from batching.errors import RegistryError
from batching.settings import Record, explain

R = TypeVar("R", bound=Record)

_KEY_OR_BRACE = re.compile(r'("(?:\\.|[^"\\])*")\s*(:)?|[{}]')


def read_edited(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with any line ends."""
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RegistryError(f"{path}, line {line}: This is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise RegistryError(f"Cannot read {path}: {error}") from None


def is_absent(path: Path) -> bool:
    """A file that cannot be looked at is not absent, and must not be read as an empty one."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError as error:
        raise RegistryError(f"Cannot read {path}: {error}") from None
    return False


def may_pass(error: BaseException | None) -> bool:
    """Whether the system caused it, as when file descriptors run out, so that the same files may read well later."""
    while error and not isinstance(error, OSError | MemoryError):
        error = error.__context__
    return error is not None


def stamp_of(path: Path) -> tuple[int, ...]:
    """It changes when the file does."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


@contextmanager
def locked(path: Path) -> Iterator[Path]:
    """Against other writers. It gives a link's target, which is what to replace."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path.resolve()}.lock"):
            yield path.resolve()
    except OSError as error:
        raise RegistryError(f"Cannot write {path}: {error}") from None


def write_whole(path: Path, text: str) -> None:
    """A reader, or a crash, sees the whole old file or the whole new one. A new file is for its owner alone."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)  # one that a crash left may be open to others
    try:
        with open(draft, "x", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _copy_permissions(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """The owner and group too, where that is allowed: an edit under sudo must not lock the server out."""
    status = source.stat()
    for user, group in [(-1, status.st_gid), (status.st_uid, -1)] if hasattr(os, "chown") else []:
        with suppress(OSError):
            os.chown(target, user, group)
    target.chmod(status.st_mode)


class JsonFile:
    def __init__(self, path: Path) -> None:
        self._path, self._text = path, read_edited(path)
        try:
            self.value: Any = json.loads(self._text)
        except json.JSONDecodeError as error:
            raise RegistryError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}") from None
        self._places: dict[tuple[str, ...], int] = {(): 0}
        keys: list[str] = []
        for token in _KEY_OR_BRACE.finditer(self._text):
            if not token[1]:
                keys = [*keys, ""] if token[0] == "{" else keys[:-1]
            elif token[2]:
                keys[-1] = json.loads(token[1])
                is_repeated = tuple(keys) in self._places and "messages" not in keys[2:]  # the one list of objects
                self._places[tuple(keys)] = token.start()
                if is_repeated:
                    raise self.fault(keys, f"{token[1]} is given twice. Rename or delete one.")

    def as_record(self, declared: type[R], version: int, kind: str) -> R:
        if isinstance(self.value, dict) and (found := self.value.get("version", version)) not in (
            version,
            str(version),
        ):
            raise self.fault(["version"], f"It has format version {found}, and this release reads {version}. Upgrade.")
        try:
            return declared.model_validate(self.value)
        except ValidationError as error:
            problem = error.errors()[0]
            raise self.fault(problem["loc"], f"This is not a valid {kind}: {explain(problem)}") from None

    def fault(self, keys: Sequence[Any], problem: str) -> RegistryError:
        """At the innermost of these nested keys that the file has."""
        place = max(self._places.get(tuple(keys[:depth]), 0) for depth in range(len(keys) + 1))
        line = self._text.count("\n", 0, place) + 1
        return RegistryError(f"{self._path}, line {line}: {problem}")
