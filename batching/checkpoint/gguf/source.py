"""A GGUF model, in one file or several, as a Source."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from batching.checkpoint.gguf import files, names
from batching.checkpoint.gguf.config import ARCHITECTURES, ORIGINAL, build_config
from batching.checkpoint.gguf.header import GgufTensor, Header, read_header
from batching.checkpoint.gguf.ollama import standardize
from batching.checkpoint.gguf.tokenizer import GgufVocabulary
from batching.checkpoint.safetensors.source import files_stamp
from batching.errors import ModelError

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repetition_range",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
}
_NOT_MODELS = {
    "mmproj": "a vision or audio projector (mmproj). Name the model's own file, which is published beside it.",
    "adapter": "a LoRA adapter. Download a model that has it merged in.",
    "imatrix": "calibration data (imatrix). Name the model's own file, which is published beside it.",
}


@dataclass(frozen=True, slots=True)
class _Contents:
    header: Header
    config: dict[str, Any]
    tensors: dict[str, GgufTensor]
    vocabulary: GgufVocabulary


class GgufSource:
    def __init__(self, path: Path) -> None:
        self._parts = tuple(files.parts(path))
        self.path = self._parts[0]
        self._cached: _Contents | None = None

    @property
    def stamp(self) -> int:
        return files_stamp([*self._parts, *files.projectors_beside(self.path)])

    @property  # Python 3.11's cached_property would make all models wait for one lock
    def _contents(self) -> _Contents:
        self._cached = self._cached or _read(self._parts, self.stamp)
        return self._cached

    @property
    def header(self) -> Header:
        return self._contents.header

    @property
    def tensors(self) -> dict[str, GgufTensor]:
        """The language model's, by transformers' names."""
        return self._contents.tensors

    @property
    def weight_bytes(self) -> int:
        return sum(stored.size_bytes for stored in self.tensors.values())

    @property
    def config(self) -> dict[str, Any]:
        return self._contents.config

    @property
    def generation_config(self) -> dict[str, Any]:
        stated = {name: self.header.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        # Stored in 32 bits, 0.95 would be shown as 0.949999988079071.
        sampling = {name: round(value, 6) if isinstance(value, float) else value for name, value in stated.items()}
        if sampling["repetition_range"] == 0:  # to llama.cpp that is no token, and not all of them
            sampling["repetition_penalty"] = None
        vocabulary = self._contents.vocabulary
        return sampling | {"eos_token_id": vocabulary.end_tokens, "suppress_tokens": vocabulary.suppressed_tokens}

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._contents.vocabulary.named_tokens

    @property
    def chat_templates(self) -> dict[str, str]:
        bos = self.tokenizer_config.get("bos_token") if self._contents.vocabulary.adds_bos else None
        found = {}
        for name, key in {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}.items():
            if text := self.header.metadata.get(key):
                # llama.cpp adds BOS itself, so publishers take it out of their templates.
                found[name] = "{{ bos_token }}" + text if bos and "bos_token" not in text and bos not in text else text
        return found

    def tokenizer(self) -> Tokenizer:
        vocabulary = self._contents.vocabulary
        try:
            return vocabulary.tokenizer(self.path)
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"The tokenizer in {self.path} is damaged: {error!r}. Download it again.") from None


def forget_headers() -> None:
    _read.cache_clear()


@lru_cache(maxsize=2)  # a load opens its source several times, and a large vocabulary takes 100 MB
def _read(parts: tuple[Path, ...], stamp: int) -> _Contents:
    stored = read_header(parts)
    try:
        header = standardize(stored)
        _check_kind(header.metadata)
        config = build_config(header)
        vocabulary = GgufVocabulary(header.metadata, config["vocab_size"])
        return _Contents(header, config, _named_tensors(header, config), vocabulary)
    except ModelError as error:
        raise ModelError(f"{parts[0]}: {error}") from None
    except KeyError as missing:
        raise ModelError(f"{parts[0]} is not a whole model: it has no {missing}. Download another file.") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelError(f"{parts[0]} is damaged: its header makes no sense ({error}). Download it again.") from None


def _check_kind(metadata: dict[str, Any]) -> None:
    kind = metadata.get("general.type")
    architecture = metadata.get("general.architecture")
    if architecture == "clip":  # older projectors have no type
        kind = "mmproj"
    if kind in _NOT_MODELS:
        raise ModelError(f"It is {_NOT_MODELS[kind]}")
    if architecture not in ARCHITECTURES:
        raise ModelError(f"Its architecture, {architecture!r}, is not one of {', '.join(ARCHITECTURES)}. {ORIGINAL}")
    if any("hadamard" in key for key in metadata):
        raise ModelError(
            "Its weights are rotated (Hadamard), which is not supported. Download another, such as Q4_K_M."
        )


def _named_tensors(header: Header, config: dict[str, Any]) -> dict[str, GgufTensor]:
    tensors = {}
    for name, stored in header.tensors.items():
        if names.is_language_model(name, config["num_hidden_layers"]):
            translated = names.translate(name, config["model_type"], config.get("layer_types", []))
            if translated is None:
                raise ModelError(f"Its tensor {name} is not supported. Download another quantization, or the original.")
            tensors[translated] = stored
    return tensors
