"""Routes that count, encode and decode tokens, in vLLM's and TabbyAPI's shapes. None loads weights."""

import asyncio

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field, StrictInt, ValidationError

from batching.api.engine_protocol import ServingEngine
from batching.api.json_io import Json, json_response
from batching.api.openai.chat import ChatCompletionRequest
from batching.api.openai.routes import default_model_name
from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.settings import Record, explain_all
from batching.text.input_processor import check_token_ids
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Conversation
from batching.types.model import ModelInfo


class TokenizeRequest(Record):
    """A TokenizeRequest has either `prompt`, or the fields of a chat."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    """Put BOS in front of `prompt`, if the tokenizer has one."""
    return_token_strs: bool = False


class EncodeRequest(Record):
    """An EncodeRequest asks for a text's tokens, in TabbyAPI's shape."""

    model: str | None = None
    text: str
    add_bos_token: bool = True


class DecodeRequest(Record):
    """A DecodeRequest asks for the text of some tokens."""

    model: str | None = None
    tokens: list[StrictInt]
    decode_special_tokens: bool = True


class TokenCheckPrompt(Record):
    """A TokenCheckPrompt is a prompt, with the room that its reply needs."""

    model: str | None = None
    prompt: str
    max_tokens: int = Field(0, ge=0)


class TokenCheckRequest(Record):
    """A TokenCheckRequest asks whether each prompt fits its model's context."""

    prompts: list[TokenCheckPrompt]


def token_routes(engine: ServingEngine, replies: ReplyGenerator) -> APIRouter:
    router = APIRouter(tags=["Tokens"])

    async def find_model(name: str | None) -> ModelInfo:
        name = name or await default_model_name(engine)
        return await replies.with_timeout(engine.describe(name))

    # These four block, so the routes run them on worker threads.

    def encode(model: ModelInfo, text: str, add_bos: bool) -> tuple[int, ...]:
        replies.limits.check("max_counted_size", len(text), "characters to count")
        tokenizer = replies.tokenizer_for(model.weights)
        tokens = tokenizer.encode(text)
        return tokenizer.with_bos(tokens) if add_bos else tokens

    def decode(model: ModelInfo, body: DecodeRequest) -> str:
        check_token_ids(body.tokens, model, "tokens")
        backend = replies.tokenizer_for(model.weights).backend
        skip_special_tokens = not body.decode_special_tokens
        [text] = backend.decode_batch([body.tokens], skip_special_tokens)  # the batch call releases the GIL
        return str(text)

    def token_strings(model: ModelInfo, tokens: tuple[int, ...]) -> list[str | None]:
        backend = replies.tokenizer_for(model.weights).backend
        return list(map(backend.id_to_token, tokens))

    def tokenizer_config(model: ModelInfo) -> Json:
        source = open_source(model.weights.path)
        config = {name: value for name, value in source.tokenizer_config.items() if name != "added_tokens_decoder"}
        special_tokens = replies.tokenizer_for(model.weights).named_tokens
        return {"eos_token": None, **config, **special_tokens, "chat_template": source.chat_templates.get("default")}

    @router.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        model = await find_model(body.model)
        chat_fields = body.model_extra or {}
        has_prompt = body.prompt is not None
        has_messages = "messages" in chat_fields
        if has_prompt == has_messages:
            raise InvalidRequest("prompt: Send either this or `messages`.", "prompt")
        if body.prompt is None:
            conversation = _parse_chat_fields(chat_fields | {"model": model.name})
            tokens = await replies.prompt_tokens(conversation)
        else:
            tokens = await asyncio.to_thread(encode, model, body.prompt, body.add_special_tokens)
        strings = await asyncio.to_thread(token_strings, model, tokens) if body.return_token_strs else None
        return json_response(
            {"count": len(tokens), "max_model_len": model.context_tokens, "tokens": tokens, "token_strs": strings}
        )

    @router.post("/detokenize")
    async def detokenize(body: DecodeRequest) -> Response:
        model = await find_model(body.model)
        return json_response({"prompt": await asyncio.to_thread(decode, model, body)})

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        """Its tokenizer_config.json, with the model's own chat template."""
        found = await find_model(model)
        return json_response(await asyncio.to_thread(tokenizer_config, found))

    @router.post("/v1/token/encode")
    async def token_encode(body: EncodeRequest) -> Response:
        model = await find_model(body.model)
        tokens = await asyncio.to_thread(encode, model, body.text, body.add_bos_token)
        return json_response({"tokens": tokens, "length": len(tokens)})

    @router.post("/v1/token/decode")
    async def token_decode(body: DecodeRequest) -> Response:
        model = await find_model(body.model)
        return json_response({"text": await asyncio.to_thread(decode, model, body)})

    @router.post("/v1/token_check")
    async def token_check(body: TokenCheckRequest) -> Response:
        """A prompt fits if its tokens and `max_tokens` together are at most the context."""
        results = []
        for checked in body.prompts:
            model = await find_model(checked.model)
            tokens = await asyncio.to_thread(encode, model, checked.prompt, add_bos=True)
            fits = len(tokens) + checked.max_tokens <= model.context_tokens
            results.append({"fits": fits, "tokenCount": len(tokens), "contextLength": model.context_tokens})
        return json_response({"prompts": results})

    return router


def _parse_chat_fields(fields: Json) -> Conversation:
    try:
        return ChatCompletionRequest.model_validate(fields).translate()
    except ValidationError as error:
        location = error.errors()[0]["loc"]
        raise InvalidRequest(explain_all(error), str(location[0]) if location else None) from None
