"""The request fields that OpenAI's chats and completions share, and prompts as text or token ids."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from batching.api.common.request_fields import UNLIMITED, GenerationFields
from batching.errors import InvalidRequest
from batching.settings import Record
from batching.types.conversation import Options

_Prompt = str | list[StrictInt]


def _as_list_of_prompts(value: Any) -> Any:
    is_many = isinstance(value, list) and value and isinstance(value[0], str | list)
    return value if is_many else [value]


# A text, a list of token ids, or a list of either.
Prompts = Annotated[list[_Prompt], BeforeValidator(_as_list_of_prompts, json_schema_input_type=_Prompt | list[_Prompt])]


def freeze_prompts(prompts: Prompts) -> tuple[str | tuple[int, ...], ...]:
    return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts)


class StreamOptions(Record):
    """StreamOptions say which chunks of a stream report usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIFields(GenerationFields):
    """OpenAIFields are the fields that OpenAI's chats and completions add to those of every dialect."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=UNLIMITED)
    """-1 is no limit but the context, and 0 needs `echo`."""
    n: int = Field(1, ge=1)
    best_of: int | None = Field(None, ge=1)
    use_beam_search: bool = False
    length_penalty: float = Field(1.0, ge=-10, le=10)
    prompt_logprobs: int | None = Field(None, ge=0)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def _check_max_tokens(self) -> Self:
        if self.max_tokens == 0 and not getattr(self, "echo", False):
            raise InvalidRequest("max_tokens: It must be at least 1, or 0 in a completion with `echo`.", "max_tokens")
        return self

    def _options(self, default_max_tokens: int | None, top_logprobs: int | None) -> Options:
        options = self._common_options()
        has_chosen = options.max_tokens is not None or options.is_unlimited
        return replace(
            options,
            max_tokens=options.max_tokens if has_chosen else default_max_tokens,
            n=self.n,
            top_logprobs=top_logprobs,
            scores_every_token=self.return_token_ids or self.return_tokens_as_token_ids,  # a trainer needs them all
            prompt_logprobs=self.prompt_logprobs,
            best_of=self.best_of,
            beam_search=self.use_beam_search,
            length_penalty=self.length_penalty,
        )
