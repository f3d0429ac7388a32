"""Ollama's Modelfile."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batching.errors import ModelError
from batching.registry.importers.ollama.values import Imported
from batching.registry.json_file import read_edited
from batching.settings import explain_all

_START = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
# Quotes close only at the end of a line, and nothing is escaped.
_INSTRUCTION = re.compile(
    r"(?:(parameter|message)[ \t]+(\w+)|(from|template|system|adapter|renderer|parser|license|requires|draft))[ \t]+"
    r'(?:"""(?s:(.*?))"""|"(?!"")(?s:(.*?))"|([^"\s].*?))[ \t]*$',
    re.IGNORECASE | re.MULTILINE,
)


def read_modelfile(path: Path) -> tuple[str, Imported]:
    """What its first FROM names, and the rest."""
    text, place = read_edited(path), 0
    first: dict[str, str] = {}
    values: dict[str, Any] = {}
    while start := _START.search(text, place):
        where = f"{path}, line {len(text[: start.end()].splitlines())}"
        if not (found := _INSTRUCTION.match(text, start.end() - 1)):
            raise ModelError(
                f"{where}: This is no instruction with a value, or its quotes never close at a line's end."
            )
        word, key, value, place = (found[1] or found[3]).lower(), found[2], found[found.lastindex or 0], found.end()
        if word == "adapter":
            raise ModelError(f"{where}: ADAPTER is not imported. Drop the line, and give PEFT's LoRA folder as --lora.")
        first.setdefault(word, value)
        if word == "parameter":
            params = values.setdefault("params", {})
            params[key] = [*params.get(key, []), value] if key == "stop" else value
        elif word == "message":
            values.setdefault("messages", []).append({"role": key.lower(), "content": value})
        elif word in ("template", "system"):
            values[word] = value
        try:
            unsupported = Imported.model_validate(values).unsupported_params
        except ValidationError as error:
            raise ModelError(f"{where}: {explain_all(error)}") from None
        if unsupported:
            raise ModelError(
                f"{where}: This server has no setting like {unsupported[0]}. Correct the line, or drop it."
            )
    if not first.get("from"):
        raise ModelError(f"{path} has no FROM line, which every Modelfile needs.")
    if "renderer" in first:  # Ollama's own code writes the prompt
        values.pop("template", None)
    return first["from"], Imported.model_validate(values)
