"""Routes that count, encode and decode tokens, in vLLM's and TabbyAPI's shapes. None loads weights."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, StrictInt, ValidationError

from batching.api.engine_protocol import Serving
from batching.api.openai.chat import ChatBody
from batching.api.openai.routes import current_model
from batching.api.responses import json_response
from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.settings import Record, explain_all
from batching.text.replies import Replies
from batching.text.requests import check_ids
from batching.types.model import ModelInfo


class OfModel(Record):
    model: str | None = None


class TokenizeBody(OfModel):
    """Either `prompt`, or the fields of a chat."""

    model_config = ConfigDict(extra="allow")

    prompt: str | None = None
    add_special_tokens: bool = True
    """Put BOS in front of `prompt`, if the tokenizer has one."""
    return_token_strs: bool = False


class EncodeBody(OfModel):
    text: str
    add_bos_token: bool = True


class DecodeBody(OfModel):
    tokens: list[StrictInt]
    decode_special_tokens: bool = True


class CheckedPrompt(OfModel):
    prompt: str
    max_tokens: int = Field(0, ge=0)


class TokenCheckBody(Record):
    prompts: list[CheckedPrompt]


def token_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter(tags=["Tokens"])

    async def find(name: str | None) -> ModelInfo:
        return await replies.in_time(engine.describe(name or await current_model(engine)))

    def encode(model: ModelInfo, text: str, with_bos: bool) -> tuple[int, ...]:
        replies.limits.check("max_counted_size", len(text), "characters to count")
        tokenizer = replies.tokenizer(model.weights)
        return tokenizer.opened(tokenizer.encode(text)) if with_bos else tokenizer.encode(text)

    def decode(model: ModelInfo, body: DecodeBody) -> str:
        check_ids(body.tokens, model, "tokens")
        backend = replies.tokenizer(model.weights).backend  # whose batch call lets go of the GIL
        return str(backend.decode_batch([body.tokens], not body.decode_special_tokens)[0])

    def names(model: ModelInfo, tokens: tuple[int, ...]) -> list[str | None]:
        return list(map(replies.tokenizer(model.weights).backend.id_to_token, tokens))

    def info(model: ModelInfo) -> dict[str, Any]:
        source = open_source(model.weights.path)
        config = {name: value for name, value in source.tokenizer_config.items() if name != "added_tokens_decoder"}
        named = replies.tokenizer(model.weights).named_tokens
        return {"eos_token": None} | config | named | {"chat_template": source.chat_templates.get("default")}

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        model, others = await find(body.model), body.model_extra or {}
        if (body.prompt is None) == ("messages" not in others):
            raise InvalidRequest("prompt: Send either this or `messages`.", "prompt")
        if body.prompt is None:
            tokens = await replies.prompt_tokens(_chat(others | {"model": model.name}).translate())
        else:
            tokens = await asyncio.to_thread(encode, model, body.prompt, body.add_special_tokens)
        pieces = await asyncio.to_thread(names, model, tokens) if body.return_token_strs else None
        return json_response(
            {"count": len(tokens), "max_model_len": model.context_tokens, "tokens": tokens, "token_strs": pieces}
        )

    @router.post("/detokenize")
    async def detokenize(body: DecodeBody) -> Response:
        return json_response({"prompt": await asyncio.to_thread(decode, await find(body.model), body)})

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        """Its tokenizer_config.json, with the model's own chat template."""
        return json_response(await asyncio.to_thread(info, await find(model)))

    @router.post("/v1/token/encode")
    async def token_encode(body: EncodeBody) -> Response:
        tokens = await asyncio.to_thread(encode, await find(body.model), body.text, body.add_bos_token)
        return json_response({"tokens": tokens, "length": len(tokens)})

    @router.post("/v1/token/decode")
    async def token_decode(body: DecodeBody) -> Response:
        return json_response({"text": await asyncio.to_thread(decode, await find(body.model), body)})

    @router.post("/v1/token_check")
    async def token_check(body: TokenCheckBody) -> Response:
        """A prompt fits if its tokens and `max_tokens` together are at most the context."""
        checks = []
        for each in body.prompts:
            model = await find(each.model)
            count, context = len(await asyncio.to_thread(encode, model, each.prompt, True)), model.context_tokens
            checks.append({"fits": count + each.max_tokens <= context, "tokenCount": count, "contextLength": context})
        return json_response({"prompts": checks})

    return router


def _chat(fields: dict[str, Any]) -> ChatBody:
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(explain_all(error), next(map(str, error.errors()[0]["loc"]), None)) from None
