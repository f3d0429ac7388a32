"""/v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Response

from batching.api.anthropic.requests import AnthropicRequest
from batching.api.anthropic.writer import AnthropicWriter
from batching.api.engine_protocol import ServingEngine
from batching.text.reply_generator import ReplyGenerator


def anthropic_routes(engine: ServingEngine, replies: ReplyGenerator) -> APIRouter:
    router = APIRouter(prefix="/v1/messages", tags=["Anthropic"])

    @router.post("")
    async def messages(body: AnthropicRequest) -> Response:
        events = replies.reply(body.translate())
        model = body.model or engine.first_model
        return AnthropicWriter(model, events, body.stop).response(body.stream)

    @router.post("/count_tokens")
    async def count_tokens(body: AnthropicRequest) -> dict[str, int]:
        """Loads no weights."""
        tokens = await replies.prompt_tokens(body.translate())
        return {"input_tokens": len(tokens)}

    return router
