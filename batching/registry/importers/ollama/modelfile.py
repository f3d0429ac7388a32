"""Ollama's Modelfile."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from batching.errors import ModelError
from batching.registry.importers.ollama.values import OllamaValues
from batching.registry.json_file import read_edited
from batching.settings import explain_all

_START = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
# Quotes close only at the end of a line, and nothing is escaped.
_INSTRUCTION = re.compile(
    r"(?:(parameter|message)[ \t]+(\w+)|(from|template|system|adapter|renderer|parser|license|requires|draft))[ \t]+"
    r'(?:"""(?s:(.*?))"""|"(?!"")(?s:(.*?))"|([^"\s].*?))[ \t]*$',
    re.IGNORECASE | re.MULTILINE,
)


class _Instruction(NamedTuple):
    """An instruction is one statement of a Modelfile, such as `PARAMETER top_k 40`."""

    word: str
    key: str  # of a parameter or a message
    value: str
    where: str  # the file and the line


def read_modelfile(path: Path) -> tuple[str, OllamaValues]:
    """What its first FROM names, and the rest."""
    first_values: dict[str, str] = {}
    values: dict[str, Any] = {}
    for word, key, value, where in _instructions(path):
        first_values.setdefault(word, value)
        if word == "adapter":
            raise ModelError(f"{where}: ADAPTER is not imported. Drop the line, and give PEFT's LoRA folder as --lora.")
        if word == "parameter":
            params = values.setdefault("params", {})
            params[key] = [*params.get(key, []), value] if key == "stop" else value
        elif word == "message":
            values.setdefault("messages", []).append({"role": key.lower(), "content": value})
        elif word in ("template", "system"):
            values[word] = value
        _check(values, where)
    if not first_values.get("from"):
        raise ModelError(f"{path} has no FROM line, which every Modelfile needs.")
    if "renderer" in first_values:  # Ollama's own code writes the prompt
        values.pop("template", None)
    return first_values["from"], OllamaValues.model_validate(values)


def _instructions(path: Path) -> Iterator[_Instruction]:
    text = read_edited(path)
    position = 0
    while start := _START.search(text, position):
        where = f"{path}, line {len(text[: start.end()].splitlines())}"
        found = _INSTRUCTION.match(text, start.end() - 1)
        if not found:
            raise ModelError(
                f"{where}: This is no instruction with a value, or its quotes never close at a line's end."
            )
        word = (found[1] or found[3]).lower()
        value = found[found.lastindex or 0]  # from whichever kind of quotes matched
        yield _Instruction(word, found[2], value, where)
        position = found.end()


def _check(values: dict[str, Any], where: str) -> None:
    """Called after each instruction, so that an error names the line that caused it."""
    try:
        unsupported = OllamaValues.model_validate(values).unsupported_params
    except ValidationError as error:
        raise ModelError(f"{where}: {explain_all(error)}") from None
    if unsupported:
        raise ModelError(f"{where}: This server has no setting like {unsupported[0]}. Correct the line, or drop it.")
