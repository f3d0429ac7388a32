"""/v1/completions: the request, its writer and its route."""

import math
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, field_validator

from batching.api.engine_protocol import ServingEngine
from batching.api.json_io import Json
from batching.api.openai.request_fields import OpenAIFields, Prompts, freeze_prompts
from batching.api.openai.writer import ChoiceWriter
from batching.errors import InvalidRequest
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Part, RawPrompts, ScoredToken, Text

_DEFAULT_MAX_TOKENS = 16  # as OpenAI's


class CompletionRequest(OpenAIFields):
    """This is the body of a completion request, whose prompts pass through no chat template."""

    prompt: Prompts
    """Text or token ids, or a list of either."""
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False
    """Put the prompt, and its logprobs, in front of each reply."""
    suffix: str = ""
    """The text after the reply, for a model that can fill in the middle."""
    add_special_tokens: bool = Field(True, validation_alias=AliasChoices("add_special_tokens", "add_bos_token"))
    """Put BOS in front of a text, if the tokenizer has one."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Keep only this many of each prompt's last tokens; -1 is as many as leave room for the reply."""

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def translate(self) -> RawPrompts:
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens: It must be at least 1, or -1.", "truncate_prompt_tokens")
        return RawPrompts(
            freeze_prompts(self.prompt),
            self._options(_DEFAULT_MAX_TOKENS, top_logprobs=self.logprobs),
            suffix=self.suffix,
            echo=self.echo,
            adds_bos=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens or 0,
        )


class CompletionWriter(ChoiceWriter):
    """A CompletionWriter gives each choice a plain text."""

    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"
    choices_share_prompt = False

    def _full_content(self, parts: Sequence[Part]) -> Json:
        return {"text": "".join([part.text for part in parts if isinstance(part, Text)])}

    def _delta_content(self, parts: Sequence[Part], is_first: bool) -> Json:
        return self._full_content(parts)

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        logprobs: Json = {
            "tokens": [self._token_text(token.chosen) for token in tokens],
            "token_logprobs": [token.chosen.logprob for token in tokens],
            "top_logprobs": [self._top_logprobs(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }
        if tokens and math.isnan(tokens[0].chosen.logprob):  # the first token of an echoed prompt
            logprobs["token_logprobs"][0] = None
            logprobs["top_logprobs"][0] = None
        return logprobs

    def _top_logprobs(self, token: ScoredToken) -> dict[str, float]:
        return {self._token_text(candidate): candidate.logprob for candidate in (*token.top, token.chosen)}


def completions_routes(engine: ServingEngine, replies: ReplyGenerator) -> APIRouter:
    router = APIRouter()

    @router.post("/completions")
    async def completions(body: CompletionRequest) -> Response:
        prompts = body.translate()
        events = replies.reply(prompts)
        model = body.model or engine.first_model
        return CompletionWriter(body, model, prompts.options, events).response()

    return router
