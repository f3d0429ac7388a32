"""Reads what an embedding model does before and after its network from the files of sentence-transformers."""

import json
from pathlib import Path
from typing import Any, TypedDict

from pydantic import PositiveInt, TypeAdapter, ValidationError

from batching.errors import ModelError
from batching.types.model import Pooling

_MODEL_CONFIG = "config_sentence_transformers.json"
_MODES: dict[str, Pooling] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean"}


class Embedder(TypedDict):
    """An Embedder says how to prepare a text and pool its states. A model's config has it under `embedder`."""

    pooling: Pooling
    dense: list[tuple[str, bool]]  # each layer's file in the model's folder, and whether tanh follows
    normalizes: bool
    dimensions: int | None  # that its vectors are cut to, after all of its modules
    max_tokens: int | None  # where it was trained on fewer than its network takes
    prefix: str
    lowercases: bool


def plain_embedder(pooling: Pooling) -> Embedder:
    return Embedder(
        pooling=pooling, dense=[], normalizes=True, dimensions=None, max_tokens=None, prefix="", lowercases=False
    )


def read_modules(folder: Path) -> Embedder | None:
    """None for a folder that sentence-transformers did not save."""
    if not (folder / "modules.json").is_file():
        return None
    try:
        return _read_modules(folder)
    except FileNotFoundError as error:
        raise ModelError(f"{error.filename} is missing. Download the model with its subfolders.") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"Cannot read the sentence-transformers files in {folder}: {error!r}") from None


def _read_modules(folder: Path) -> Embedder:
    def read(name: str) -> Any:
        try:
            return json.loads((folder / name).read_bytes())
        except ValueError as error:
            raise ModelError(f"Cannot read {folder / name}: {error}") from None

    def read_optional(name: str) -> Any:
        return read(name) if (folder / name).exists() else {}

    modules = read("modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    normalizes = kinds[-1] == "Normalize"
    dense_modules = modules[2:-1] if normalizes else modules[2:]
    expected_kinds = ["Transformer", "Pooling"] + ["Dense"] * len(dense_modules)
    if kinds[: len(expected_kinds)] != expected_kinds:
        raise ModelError(
            f"Its modules are {', '.join(kinds)}. Only Transformer, Pooling, Dense and Normalize run, in that order."
        )
    dense = []
    for module in dense_modules:
        weights_file = f"{module['path']}/model.safetensors"
        (folder / weights_file).stat()  # raises now if it is missing, as only the first request reads it
        dense.append((weights_file, _has_tanh(read(f"{module['path']}/config.json"))))

    pooling_config = read(f"{modules[1]['path']}/config.json")
    text_config = read_optional("sentence_bert_config.json")
    model_config = read_optional(_MODEL_CONFIG)
    prefix = _default_prompt(model_config)
    if prefix and not pooling_config.get("include_prompt", True):
        raise ModelError("It leaves its default prompt out of the pooling, which is not supported.")
    if "message" in text_config.get("modality_config", ()):
        raise ModelError("It puts its inputs through a chat template, which is not supported for embeddings.")
    return Embedder(
        pooling=_pooling(pooling_config),
        dense=dense,
        normalizes=normalizes,
        dimensions=_truncate_dim(model_config),
        max_tokens=text_config.get("max_seq_length") or read_optional("tokenizer_config.json").get("model_max_length"),
        prefix=prefix,
        lowercases=bool(text_config.get("do_lower_case")),
    )


def _default_prompt(model_config: dict[str, Any]) -> str:
    name = model_config.get("default_prompt_name")
    prompts = model_config.get("prompts") or {}
    if name and name not in prompts:
        raise ModelError(f"The default_prompt_name in its {_MODEL_CONFIG}, {name!r}, is none of its prompts.")
    prompt: str = prompts[name] if name else ""
    return prompt


def _truncate_dim(model_config: dict[str, Any]) -> int | None:
    stated = model_config.get("truncate_dim")
    try:
        return None if stated is None else TypeAdapter(PositiveInt).validate_python(stated)
    except ValidationError:
        raise ModelError(f"The truncate_dim in its {_MODEL_CONFIG}, {stated!r}, is no positive integer.") from None


def _pooling(config: dict[str, Any]) -> Pooling:
    modes = config.get("pooling_mode")
    if not modes:  # older files have a flag for each mode
        flags = [key for key, is_set in config.items() if is_set and "pooling_mode_" in key]
        names = [flag.removeprefix("pooling_mode_") for flag in flags]
        modes = [_OLDER_MODES.get(name, name) for name in names] or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _MODES:
        raise ModelError(f"Its pooling is {mode}, and not one of {', '.join(_MODES)}.")
    return _MODES[mode]


def _has_tanh(dense_config: dict[str, Any]) -> bool:
    activation: str = dense_config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh") or dense_config.get("use_residual"):
        raise ModelError(f"A dense layer may have Tanh or Identity, and no residual. Its layer has {dense_config}.")
    return activation == "Tanh"
