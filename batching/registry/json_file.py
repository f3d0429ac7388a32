"""JSON files that people edit by hand, such as the registry. What is wrong in one is reported with its line."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock
from pydantic import ValidationError

from batching.atomic import atomic_write
from batching.errors import RegistryError
from batching.settings import Record, explain

R = TypeVar("R", bound=Record)
KeyPath = tuple[str, ...]  # the keys and list indexes that lead to a value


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


@contextmanager
def locked(path: Path) -> Iterator[Path]:
    """Locks a file against other writers. It gives a link's target, which is the file to replace."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path.resolve()}.lock"):
            yield path.resolve()
    except OSError as error:
        raise RegistryError(f"Cannot write {path}: {error}") from None


def write_whole(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text + "\n", "utf-8")


class JsonFile:
    """A JsonFile is a parsed file that can tell on which line each of its keys stands."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = read_edited(path)
        try:
            self.value: Any = json.loads(self._text, object_pairs_hook=self._object_without_repeats)
        except json.JSONDecodeError as error:
            raise RegistryError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}") from None

    def as_record(self, declared: type[R], version: int, kind: str) -> R:
        found = self.value.get("version", version) if isinstance(self.value, dict) else version
        if found not in (version, str(version)):
            raise self.fault(["version"], f"It has format version {found}, and this release reads {version}. Upgrade.")
        try:
            return declared.model_validate(self.value)
        except ValidationError as error:
            problem = error.errors()[0]
            raise self.fault(problem["loc"], f"This is not a valid {kind}: {explain(problem)}") from None

    def fault(self, keys: Sequence[Any], problem: str) -> RegistryError:
        """An error at the innermost of these nested keys that the file has."""
        wanted = tuple(map(str, keys))
        return self._error_at([offset for path, offset in self._key_offsets() if path == wanted[: len(path)]], problem)

    def _object_without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) == len(pairs):
            return members
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        places = [(path, offset) for path, offset in self._key_offsets() if path[-1:] == (key,)]
        uses = Counter(path for path, _ in places)
        problem = f"{json.dumps(key, ensure_ascii=False)} is given twice. Rename or delete one."
        raise self._error_at([offset for path, offset in places if uses[path] > 1], problem)

    def _error_at(self, offsets: list[int], problem: str) -> RegistryError:
        """At the last of these offsets into the text."""
        if not offsets:
            return RegistryError(f"{self._path}: {problem}")
        line = self._text.count("\n", 0, max(offsets)) + 1
        return RegistryError(f"{self._path}, line {line}: {problem}")

    def _key_offsets(self) -> Iterator[tuple[KeyPath, int]]:
        """JSON is YAML too, and YAML's parser keeps positions. It wants no tabs, nor a line end before a colon."""
        one_line = self._text.replace("\t", " ").replace("\n", " ")
        with suppress(yaml.YAMLError):  # a control character in a string; the error then names no line
            if root := yaml.compose(one_line):
                yield from _offsets_under(root, (), 0)


def _offsets_under(node: yaml.Node, path: KeyPath, offset: int) -> Iterator[tuple[KeyPath, int]]:
    yield path, offset
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _offsets_under(value, (*path, key.value), key.start_mark.index)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _offsets_under(item, (*path, str(index)), item.start_mark.index)
