"""The models.json of exllamav2-openai-server."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batching.errors import ModelError
from batching.registry.importers.ollama.values import Imported
from batching.registry.importers.scan import Found
from batching.registry.json_file import JsonFile
from batching.registry.paths import expand, resolve
from batching.registry.store import Entry, canonical
from batching.settings import ModelSettings, explain

log = logging.getLogger(__name__)


def read_models_json(path: Path) -> Found:
    file = JsonFile(path)
    if not isinstance(file.value, dict) or not all(isinstance(each, dict) for each in file.value.values()):
        raise file.fault([], "This is not the models.json of exllamav2-openai-server, which maps names to objects.")
    for name in file.value:
        yield canonical(name), partial(_entry, file, name, path.parent)


def _entry(file: JsonFile, name: str, folder: Path) -> Entry:
    record: dict[str, Any] = dict(file.value[name])
    lost = [key for key in record if key not in Entry.model_fields]
    if isinstance(settings := record.get("settings"), dict):
        lost += [key for key, value in settings.items() if value and key not in ModelSettings.model_fields]
        record["settings"] = {key: value for key, value in settings.items() if key in ModelSettings.model_fields}
        if isinstance(lora := settings.get("lora"), str) and lora:
            record["settings"]["lora"] = str(resolve(folder / expand(lora.replace("\\", "/"))))
    if isinstance(ollama := record.get("ollama"), dict):  # it has the licence and Ollama's config too
        record["ollama"] = {key: value for key, value in ollama.items() if key in Imported.model_fields}
    if isinstance(given := record.get("model_dir"), str):
        record["model_dir"] = resolve(folder / expand(given.replace("\\", "/")))
    try:
        entry = Entry.model_validate({key: value for key, value in record.items() if key in Entry.model_fields})
    except ValidationError as error:
        raise ModelError(str(file.fault([name, *error.errors()[0]["loc"]], explain(error.errors()[0])))) from None
    if lost:
        log.warning(
            "%s: %s cannot be carried over, as this server has no such setting.", canonical(name), ", ".join(lost)
        )
    return entry
