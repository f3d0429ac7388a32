"""/v1/responses."""

from fastapi import APIRouter, Response

from batching.api.engine_protocol import ServingEngine
from batching.api.openai_responses.requests import ResponsesRequest
from batching.api.openai_responses.writer import ResponsesWriter
from batching.text.reply_generator import ReplyGenerator


def responses_routes(engine: ServingEngine, replies: ReplyGenerator) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/responses")
    async def responses(body: ResponsesRequest) -> Response:
        events = replies.reply(body.translate())
        model = body.model or engine.first_model
        return ResponsesWriter(model, events, body).response(body.stream)

    return router
