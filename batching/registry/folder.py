"""What a model's small files say about it."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from batching.errors import ModelError
from batching.families import outline
from batching.records import ModelInfo, Weights
from batching.settings import Loading, ModelSettings, Sampling, explain_all

_GENERATION_DEFAULTS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


def read_json(path: Path) -> dict[str, Any]:
    """A missing file is an empty one."""
    try:
        contents = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from None
    if not isinstance(contents, dict):
        raise ModelError(f"{path} does not hold a JSON object.")
    return contents


def weight_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden ._ file beside each that it copies.
    return sorted(folder.glob("[!.]*.safetensors"))


def files_stamp(folder: Path) -> int:
    try:
        files = [path.stat() for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors")]
    except OSError:
        return 0
    return sum(file.st_mtime_ns + file.st_size for file in files)


class FolderSource:
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config = read_json(folder / "config.json")
        if stated := read_json(folder / "quantize_config.json") | (self.config.get("quantization_config") or {}):
            self.config["quantization_config"] = stated


def describe_folder(name: str, folder: Path, created: int, *layers: ModelSettings) -> ModelInfo:
    """`layers` of settings, the strongest first, go on top of the model's own."""
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} is not a model's folder: it has no config.json.")
    if not weight_files(folder):
        raise ModelError(f"{folder} has no .safetensors files. Only those are loaded, never pickles such as .bin.")
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    try:
        own = Sampling.model_validate({field: generation.get(field) for field in _GENERATION_DEFAULTS})
    except ValidationError as error:
        raise ModelError(f"{folder / 'generation_config.json'}: {explain_all(error)}") from None
    settings = ModelSettings.layered(*layers, own)

    end_tokens: set[int] = set()
    for given in (config.get("eos_token_id"), generation.get("eos_token_id")):
        end_tokens.update(given if isinstance(given, list) else [] if given is None else [given])
    vocabulary, native_context = outline(config)
    context = settings.max_seq_len or native_context
    if outside := [token for token in settings.logit_bias if not 0 <= token < vocabulary]:
        raise ModelError(f"--logit-bias names token {outside[0]}, but {name} has tokens 0 to {vocabulary - 1}.")
    weights = Weights(folder, files_stamp(folder), Loading.model_validate(settings.model_dump()))
    return ModelInfo(name, created, weights, settings, context, vocabulary, frozenset(end_tokens))
