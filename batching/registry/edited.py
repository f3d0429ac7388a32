"""Files that people edit by hand. What is wrong in one is reported with its line."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from batching.errors import RegistryError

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


class EditedJson:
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

    def fault(self, keys: Sequence[Any], problem: str) -> RegistryError:
        """At the innermost of these nested keys that the file has."""
        place = max(self._places.get(tuple(keys[:depth]), 0) for depth in range(len(keys) + 1))
        line = self._text.count("\n", 0, place) + 1
        return RegistryError(f"{self._path}, line {line}: {problem}")
