from typing import Any

from fastapi import APIRouter, Response

from batching.api.openai.answers import Answer, ChatAnswer, CompletionAnswer, error_frame
from batching.api.openai.requests import ChatBody, CompletionBody
from batching.api.responses import DeferredJSON, EventStream
from batching.engine.engine import Engine
from batching.text.replies import Replies


def openai_routes(engine: Engine, replies: Replies) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"description": '`{"error": {"message", "type", "param", "code"}}`'}
    }
    router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=errors)

    def respond(body: ChatBody | CompletionBody, shape: type[Answer]) -> Response:
        asked = body.translate()
        answer = shape(body.model or engine.first_model, replies.reply(asked), asked.options.top_logprobs is not None)
        return (
            EventStream(answer.frames(body.stream_options), error_frame)
            if body.stream
            else DeferredJSON(answer.collect)
        )

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        return respond(body, ChatAnswer)

    @router.post("/completions")
    async def completions(body: CompletionBody) -> Response:
        return respond(body, CompletionAnswer)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        """Loaded models come first."""
        listed = [
            {
                "id": model.name,
                "object": "model",
                "created": model.created,
                "owned_by": "batching",
                "max_model_len": model.context_tokens,
            }
            for model in await engine.models()
        ]
        return {"object": "list", "data": listed}

    return router
