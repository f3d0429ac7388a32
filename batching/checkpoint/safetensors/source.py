"""A model as transformers saves it: a folder of JSON and safetensors files."""

import glob
import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from batching.errors import ModelError
from batching.registry.embedder import read_modules
from batching.registry.json_file import stamp_of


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


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path} as UTF-8 text: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden ._ file beside each that it copies.
    paths = sorted(folder.glob("[!.]*.safetensors"))
    # Mistral publishes a second copy of the weights, under names of its own.
    return [path for path in paths if not path.name.startswith("consolidated")] or paths


def files_stamp(paths: Iterable[Path]) -> int:
    """It changes when one of the files is written, replaced, added or removed, even if its mtime is put back."""
    stamps = sorted((path.name, stamp_of(path)) for path in paths)
    return int.from_bytes(hashlib.sha256(repr(stamps).encode()).digest()[:8]) >> 1


def read_folder_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if stated := read_json(folder / "quantize_config.json") | (config.get("quantization_config") or {}):
        config["quantization_config"] = stated
    if embedder := read_modules(folder):
        config |= {"embedder": embedder, "tie_word_embeddings": True}  # it is saved without a head
    return config


def check_whole(folder: Path) -> None:
    """By the shards' names, since quantizers often leave the original's index in place."""
    from safetensors import SafetensorError, safe_open

    for path in weight_files(folder):
        shard = re.fullmatch(r"(.*)-\d+(-of-(\d+)\.safetensors)", path.name)
        if shard and len(list(folder.glob(f"{glob.escape(shard[1])}-*{shard[2]}"))) < int(shard[3]):
            raise ModelError(f"{folder} lacks some of its {int(shard[3])} shards. Finish its download.")
        try:
            safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"{path} is damaged or incomplete: {error}. Download it again.") from None


class FolderSource:
    def __init__(self, folder: Path) -> None:
        self.path = folder

    @property
    def stamp(self) -> int:
        files = [*self.path.glob("*"), *self.path.glob("[0-9]_*/*")]  # the latter are sentence-transformers' modules
        return files_stamp(path for path in files if path.suffix in (".json", ".jinja", ".safetensors"))

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in weight_files(self.path))

    @cached_property
    def config(self) -> dict[str, Any]:
        folder = self.path
        if not folder.exists():
            raise ModelError(f"{folder} does not exist.")
        if not (folder / "config.json").is_file():
            if (folder / "adapter_config.json").is_file():
                raise ModelError(f"{folder} holds an adapter. Name its base as the model, and this folder as --lora.")
            raise ModelError(f"{folder} is not a model's folder: it has no config.json, and no GGUF model.")
        if not weight_files(folder):
            raise ModelError(f"{folder} has no .safetensors files. Only those are loaded, never pickles such as .bin.")
        return read_folder_config(folder)

    @property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.path / "generation_config.json")

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return read_json(self.path / "special_tokens_map.json") | read_json(self.path / "tokenizer_config.json")

    @property
    def chat_templates(self) -> dict[str, str]:
        if (path := self.path / "chat_template.jinja").is_file():
            return {"default": read_text(path)}
        found = read_json(self.path / "chat_template.json").get("chat_template")
        found = found or self.tokenizer_config.get("chat_template") or []
        return {"default": found} if isinstance(found, str) else {each["name"]: each["template"] for each in found}

    def tokenizer(self) -> Tokenizer:
        path = self.path / "tokenizer.json"
        if not path.is_file():
            raise ModelError(f"{self.path} has no tokenizer.json. Copy it from the model that this one was made from.")
        try:
            return Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"Cannot read {path}: {error}") from None
