"""/v1/completions."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, field_validator

from batching.api.engine_protocol import Serving
from batching.api.openai.request_fields import Body
from batching.api.openai.writer import Answer, Json
from batching.errors import InvalidRequest
from batching.text.replies import Replies
from batching.types.conversation import Part, RawPrompts, ScoredToken, Text


def _as_prompts(prompt: Any) -> Any:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


_Prompt = str | list[StrictInt]


class CompletionBody(Body):
    prompt: Annotated[list[_Prompt], BeforeValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt])]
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
        prompts = tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in self.prompt)
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens: It must be at least 1, or -1.", "truncate_prompt_tokens")
        options, kept_tokens = self._options(16, self.logprobs), self.truncate_prompt_tokens or 0
        return RawPrompts(prompts, options, self.suffix, self.echo, self.add_special_tokens, kept_tokens)


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    choices_share_prompt = False

    def _whole(self, parts: Sequence[Part]) -> Json:
        return {"text": "".join([part.text for part in parts if isinstance(part, Text)])}

    def _part(self, parts: Sequence[Part], is_first: bool) -> Json:
        return self._whole(parts)

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        logprobs: Json = {
            "tokens": [self._shown(token.chosen) for token in tokens],
            "token_logprobs": [token.chosen.logprob for token in tokens],
            "top_logprobs": [{self._shown(each): each.logprob for each in (*one.top, one.chosen)} for one in tokens],
            "text_offset": [token.offset for token in tokens],
        }
        if tokens and math.isnan(tokens[0].chosen.logprob):
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs


def completions_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter()

    @router.post("/completions")
    async def completions(body: CompletionBody) -> Response:
        asked = body.translate()
        return CompletionAnswer(body, body.model or engine.first_model, asked.options, replies.reply(asked)).response()

    return router
