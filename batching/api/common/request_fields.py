"""The request fields that every dialect takes besides its own."""

import hashlib
import random
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, field_validator, model_validator

from batching.api.common.structured_output import StructuredOutputFields
from batching.api.common.unknown_fields import LenientRecord
from batching.api.json_io import Json
from batching.errors import InvalidRequest
from batching.settings import Record, Sampling, Texts
from batching.text.parsers.reasoning import Effort
from batching.types.conversation import Options, OutputFormat

# Other servers' names. SillyTavern sends several for one value; ours counts first, and then the first of these.
_ALIASES = {
    "max_tokens": ("max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_length",),
    "seed": ("sampler_seed",),
    "stop": ("stopping_strings",),
    "typical_p": ("typical",),
    "top_n_sigma": ("nsigma",),
    "repetition_penalty": ("rep_pen", "repeat_penalty"),
    "repetition_range": ("repetition_penalty_range", "rep_pen_range", "repeat_last_n", "penalty_range"),
    "dry_penalty_last_n": ("dry_range",),
    "custom_token_bans": ("banned_tokens",),
    "allowed_token_ids": ("allowed_tokens",),
}

UNLIMITED = -1  # as llama.cpp's clients and Ollama's send it


def _refuse_zero(count: int) -> int:
    if count == 0:
        raise ValueError("It must be greater than 0, or -1 for no limit")
    return count


TokenLimit = Annotated[int, Field(ge=UNLIMITED), AfterValidator(_refuse_zero)]


class SchedulingFields(Record):
    """SchedulingFields decide when a request runs, and whose prefix cache it may use."""

    service_tier: str | None = None
    """`flex` marks background work."""
    priority: int = Field(0, lt=1 << 31)
    """Above 0 marks background work. Nothing goes ahead of 0."""
    cache_salt: str = ""
    """Requests share cached tokens only if their salts are equal."""

    @field_validator("cache_salt")
    @classmethod
    def _hash_salt(cls, salt: str) -> str:
        """A client's salt may be of any size."""
        if not salt:
            return ""
        return hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()

    @property
    def effective_priority(self) -> int:
        """As `Request.priority`."""
        tier_priority = 1 if self.service_tier == "flex" else 0
        return max(self.priority, tier_priority)


def _split_comma_separated(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [item for item in value.split(",") if item.strip()]


class GenerationFields(LenientRecord, Sampling, StructuredOutputFields, SchedulingFields):
    """GenerationFields steer a reply in every dialect.

    A sampling field that a request leaves out comes from the server's flags, the registry or the model.
    """

    model: str | None = None
    """By default, the one that --model names."""
    max_tokens: TokenLimit | None = None
    """-1 is no limit but the context."""
    max_completion_tokens: TokenLimit | None = None
    """Takes precedence over max_tokens."""
    min_tokens: int = Field(0, ge=0)
    seed: int | None = None
    """-1 is a random one."""
    ignore_eos: bool = False
    ban_eos_token: bool = False
    stop_token_ids: list[int] = []
    custom_token_bans: Annotated[list[int], BeforeValidator(_split_comma_separated)] = []
    allowed_token_ids: list[StrictInt] = []
    banned_strings: Texts = ()
    bad_words: Texts = ()
    skip_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _merge_aliases(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        merged = dict(fields)
        for name, aliases in _ALIASES.items():
            values = [merged.pop(key, None) for key in (name, *aliases)]
            if present := [value for value in values if value is not None]:
                merged[name] = present[0]
        if merged.get("max_tokens") == -2 and "max_tokens" not in fields:  # `n_predict` for "fill the context"
            merged["max_tokens"] = UNLIMITED
        return merged

    def _common_options(
        self, dialect_format: OutputFormat | None = None, dialect_max_tokens: int | None = None
    ) -> Options:
        """The arguments are what the dialect's own fields ask for."""
        max_tokens = dialect_max_tokens or self.max_completion_tokens or self.max_tokens
        return Options(
            self.model,
            Sampling.layered(self),
            max_tokens=None if max_tokens == UNLIMITED else max_tokens,
            is_unlimited=max_tokens == UNLIMITED,
            seed=random.getrandbits(64) if self.seed == -1 else self.seed,
            ignore_eos=self.ignore_eos,
            format=self._output_format(dialect_format),
            min_tokens=self.min_tokens,
            stop_tokens=frozenset(self.stop_token_ids),
            skip_special_tokens=self.skip_special_tokens,
            ban_end_tokens=self.ban_eos_token,
            banned_strings=self.banned_strings + self.bad_words,
            banned_tokens=frozenset(self.custom_token_bans),
            allowed_tokens=frozenset(self.allowed_token_ids),
            priority=self.effective_priority,
            cache_salt=self.cache_salt,
        )


class TemplateFields(Record):
    """TemplateFields reach the chat template. A dialect's own field for the same thing wins."""

    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)
    """-1 is no limit."""

    @model_validator(mode="after")
    def _refuse_reserved_variables(self) -> Self:
        for name in ("messages", "tools"):
            if name in self.chat_template_kwargs:
                raise InvalidRequest(f"chat_template_kwargs: `{name}` comes from the request.", "chat_template_kwargs")
        return self

    @property
    def _effort(self) -> str | None:
        return self.reasoning_effort or to_effort(self.enable_thinking)

    @property
    def _thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget


def to_effort(switch_or_level: bool | str | None) -> str | None:
    """As `Conversation.reasoning_effort`."""
    if isinstance(switch_or_level, bool):
        return "on" if switch_or_level else "none"
    return switch_or_level
