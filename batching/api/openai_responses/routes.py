from fastapi import APIRouter, Response

from batching.api.engine_protocol import Serving
from batching.api.openai_responses.requests import ResponsesBody
from batching.api.openai_responses.writer import ResponseAnswer
from batching.text.replies import Replies


def responses_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/responses")
    async def responses(body: ResponsesBody) -> Response:
        answer = ResponseAnswer(body.model or engine.first_model, replies.reply(body.translate()), body)
        return answer.response(body.stream)

    return router
