"""What the bodies of chats and completions share."""

from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from batching.api.common.request_fields import Generation
from batching.errors import InvalidRequest
from batching.settings import Record
from batching.types.conversation import Options


class StreamOptions(Record):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Generation):
    """These are the fields that OpenAI's chats and completions add to those of every dialect."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=0)
    """0 needs `echo`."""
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
        return replace(
            options,
            max_tokens=default_max_tokens if options.max_tokens is None else options.max_tokens,
            n=self.n,
            top_logprobs=top_logprobs,
            prompt_logprobs=self.prompt_logprobs,
            best_of=self.best_of,
            beam_search=self.use_beam_search,
            length_penalty=self.length_penalty,
        )
