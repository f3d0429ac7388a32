"""What an embedding model does around its network. A model's config has this under the key `embedder`."""

import json
from pathlib import Path
from typing import Any, TypedDict

from batching.errors import ModelError
from batching.types.model import Pooling

_MODES: dict[str, Pooling] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
_ACTIVATIONS = {"Identity": False, "Tanh": True}


class Embedder(TypedDict):
    pooling: Pooling
    dense: list[tuple[str, bool]]  # each layer's file in the model's folder, and whether tanh follows
    normalizes: bool
    max_tokens: int | None  # where it was trained on fewer than its network takes
    prefix: str
    lowercases: bool


def plain_embedder(pooling: Pooling) -> Embedder:
    return Embedder(pooling=pooling, dense=[], normalizes=True, max_tokens=None, prefix="", lowercases=False)


def read_modules(folder: Path) -> Embedder | None:
    """From the files that sentence-transformers saves."""
    if not (folder / "modules.json").is_file():
        return None
    try:
        return _read_modules(folder)
    except FileNotFoundError as error:
        raise ModelError(f"{error.filename} is missing. Download the model with its subfolders.") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"Cannot read the sentence-transformers files in {folder}: {error!r}") from None


def _read_modules(folder: Path) -> Embedder:
    def read(name: str, required: bool = True) -> Any:
        return json.loads((folder / name).read_bytes()) if required or (folder / name).exists() else {}

    modules = read("modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    dense = modules[2 : -1 if kinds[-1] == "Normalize" else None]
    if kinds[: 2 + len(dense)] != ["Transformer", "Pooling", *["Dense"] * len(dense)]:
        raise ModelError(
            f"Its modules are {', '.join(kinds)}. Only Transformer, Pooling, Dense and Normalize run, in that order."
        )
    for each in dense:
        (folder / each["path"] / "model.safetensors").stat()  # read only by the first request
    pooling, text = read(f"{modules[1]['path']}/config.json"), read("sentence_bert_config.json", required=False)
    prompts = read("config_sentence_transformers.json", required=False)
    prefix = prompts["prompts"][name] if (name := prompts.get("default_prompt_name")) else ""
    if prefix and not pooling.get("include_prompt", True):
        raise ModelError("It leaves its default prompt out of the pooling, which is not supported.")
    if "message" in text.get("modality_config", ()):
        raise ModelError("It puts its inputs through a chat template, which is not supported for embeddings.")
    return Embedder(
        pooling=_pooling(pooling),
        dense=[(f"{each['path']}/model.safetensors", _has_tanh(read(f"{each['path']}/config.json"))) for each in dense],
        normalizes=kinds[-1] == "Normalize",
        max_tokens=text.get("max_seq_length") or read("tokenizer_config.json", required=False).get("model_max_length"),
        prefix=prefix,
        lowercases=bool(text.get("do_lower_case")),
    )


def _pooling(config: dict[str, Any]) -> Pooling:
    flagged = (key.removeprefix("pooling_mode_") for key, on in config.items() if on and "pooling_mode_" in key)
    modes = config.get("pooling_mode") or [_OLDER_MODES.get(mode, mode) for mode in flagged] or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _MODES:
        raise ModelError(f"Its pooling is {mode}, and not one of {', '.join(_MODES)}.")
    return _MODES[mode]


def _has_tanh(dense: dict[str, Any]) -> bool:
    activation = dense.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or dense.get("use_residual"):
        raise ModelError(f"A dense layer may have Tanh or Identity, and no residual. Its layer has {dense}.")
    return _ACTIVATIONS[activation]
