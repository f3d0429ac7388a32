from contextlib import suppress
from typing import Any

from fastapi import APIRouter

from batching.api.engine_protocol import Serving
from batching.api.openai.chat import chat_routes
from batching.api.openai.completions import completions_routes
from batching.api.openai.embeddings import embeddings_routes
from batching.errors import UnknownModel
from batching.text.replies import Replies
from batching.types.model import ModelInfo


def openai_routes(engine: Serving, replies: Replies) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {
        "4XX": {"description": '`{"error": {"message", "type", "param", "code"}}`'}
    }
    router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=errors)

    for routes in (chat_routes, completions_routes, embeddings_routes):
        router.include_router(routes(engine, replies))

    @router.get("/models")
    @router.get("/model/list")
    async def models() -> dict[str, Any]:
        """Loaded models come first."""
        return {"object": "list", "data": list(map(_gpu, await engine.models()))}

    @router.get("/models/{name:path}")
    async def named_model(name: str) -> dict[str, Any]:
        return _gpu(await replies.in_time(engine.describe(name)))

    @router.get("/model")
    async def model() -> dict[str, Any]:
        """The one that --model names, or else the first in the list."""
        return _gpu(await replies.in_time(engine.describe(await current_model(engine))))

    return router


async def current_model(engine: Serving) -> str | None:
    """For clients that take a server to have one model."""
    if engine.first_model:
        with suppress(UnknownModel):  # to a caller that may not use it
            return (await engine.describe(None)).name
    return next((model.name for model in await engine.models() if not model.pooling), None)


def _gpu(model: ModelInfo) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "batching",
        "parent": model.parent,
        "max_model_len": model.context_tokens,
    }
