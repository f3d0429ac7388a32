from fastapi import APIRouter, Response

from batching.api.anthropic.requests import MessagesBody
from batching.api.anthropic.writer import MessageAnswer
from batching.api.engine_protocol import Serving
from batching.text.replies import Replies


def anthropic_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter(prefix="/v1/messages", tags=["Anthropic"])

    @router.post("")
    async def messages(body: MessagesBody) -> Response:
        answer = MessageAnswer(body.model or engine.first_model, replies.reply(body.translate()), body.stop)
        return answer.response(body.stream)

    @router.post("/count_tokens")
    async def count_tokens(body: MessagesBody) -> dict[str, int]:
        """Loads no weights."""
        return {"input_tokens": len(await replies.prompt_tokens(body.translate()))}

    return router
