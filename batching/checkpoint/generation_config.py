"""What a model's files say about generating: its sampling defaults, its end tokens and its suppressed tokens."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from batching.checkpoint.source import Source
from batching.errors import ModelError
from batching.settings import Record, Sampling, explain_all

# The fields of `Sampling` by their keys in generation_config.json. A GGUF file's keys are translated to these.
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repetition_penalty",
    "repetition_range": "repetition_range",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "stop_strings": "stop",
}
# These change replies in transformers or llama.cpp unless they are empty, zero or null, and have no setting here.
_UNSUPPORTED_KEYS = (
    "begin_suppress_tokens",
    "sequence_bias",
    "no_repeat_ngram_size",
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "watermarking_config",
    "epsilon_cutoff",
    "eta_cutoff",
    "top_h",
    "mirostat",
)


class _TokenSettings(Record):
    """_TokenSettings are the keys that name tokens, which a generation config and a model's config may both hold."""

    eos_token_id: int | list[int] = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []

    @property
    def end_tokens(self) -> set[int]:
        return set(self.eos_token_id) if isinstance(self.eos_token_id, list) else {self.eos_token_id}


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    """A GenerationConfig holds the defaults that a model's files give for its replies."""

    sampling: Sampling
    end_tokens: frozenset[int]
    suppressed_tokens: frozenset[int]
    unsupported: tuple[str, ...]  # the keys that are stated and not applied


def read_generation_config(source: Source, vocabulary: int) -> GenerationConfig:
    config = source.config
    stated = source.generation_config
    text_config: dict[str, Any] = config.get("text_config") or {}
    try:
        sampling = Sampling.model_validate({field: stated.get(key) for key, field in _SAMPLING_FIELDS.items()})
        from_generation_config = _TokenSettings.model_validate(stated)
        from_config = _TokenSettings.model_validate(config)
        from_text_config = _TokenSettings.model_validate(text_config)
    except ValidationError as error:
        raise ModelError(f"The sampling defaults in {source.path}: {explain_all(error)}") from None

    end_tokens = from_generation_config.end_tokens | from_config.end_tokens
    if not end_tokens:
        # A text_config often has its class's default, which may be an ordinary token, so it only fills a gap.
        end_tokens = from_text_config.end_tokens
    tokens = _TokenSettings.layered(from_generation_config, from_config, from_text_config)
    bad_tokens = {word[0] for word in tokens.bad_words_ids if len(word) == 1} - end_tokens
    suppressed = {token for token in (*tokens.suppress_tokens, *bad_tokens) if 0 <= token < vocabulary}
    unsupported = [key for key in _UNSUPPORTED_KEYS if stated.get(key)]
    if any(len(word) > 1 for word in tokens.bad_words_ids):
        unsupported.append("bad_words_ids of several tokens")
    return GenerationConfig(sampling, frozenset(end_tokens), frozenset(suppressed), tuple(unsupported))
