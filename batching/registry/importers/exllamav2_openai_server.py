"""The models.json of exllamav2-openai-server."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batching.errors import ModelError
from batching.registry.importers.ollama.values import OllamaValues
from batching.registry.importers.scan import Found
from batching.registry.json_file import JsonFile
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, canonical
from batching.settings import ModelSettings, Record, explain

log = logging.getLogger(__name__)


def read_models_json(path: Path) -> Found:
    file = JsonFile(path)
    if not isinstance(file.value, dict) or not all(isinstance(each, dict) for each in file.value.values()):
        raise file.fault([], "This is not the models.json of exllamav2-openai-server, which maps names to objects.")
    for name in file.value:
        yield canonical(name), partial(_entry, file, name, path.parent)


def _entry(file: JsonFile, name: str, folder: Path) -> Entry:
    record = file.value[name]
    fields, lost = _split_known(record, Entry)
    settings = fields.get("settings")
    if isinstance(settings, dict):
        fields["settings"], unknown = _split_known(settings, ModelSettings)
        lost += [key for key in unknown if settings[key]]
        lora = settings.get("lora")
        if lora and isinstance(lora, str):
            fields["settings"]["lora"] = str(_path(folder, lora))
    if isinstance(fields.get("ollama"), dict):  # it has the licence and Ollama's config too
        fields["ollama"], _ = _split_known(fields["ollama"], OllamaValues)
    if isinstance(fields.get("model_dir"), str):
        fields["model_dir"] = _path(folder, fields["model_dir"])
    try:
        entry = Entry.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ModelError(str(file.fault([name, *problem["loc"]], explain(problem)))) from None
    if lost:
        log.warning(
            "%s: %s cannot be carried over, as this server has no such setting.", canonical(name), ", ".join(lost)
        )
    return entry


def _split_known(given: dict[str, Any], declared: type[Record]) -> tuple[dict[str, Any], list[str]]:
    """The fields that are declared, and the names of the others."""
    known = {key: value for key, value in given.items() if key in declared.model_fields}
    return known, [key for key in given if key not in known]


def _path(folder: Path, given: str) -> Path:
    return resolve(folder / expand(given.replace("\\", "/")))
