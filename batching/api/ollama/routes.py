import asyncio
import time

from fastapi import APIRouter, Response
from starlette.background import BackgroundTask

from batching.api.engine_protocol import Serving
from batching.api.ollama.models import listed, shown
from batching.api.ollama.requests import ChatBody, EmbedBody, GenerateBody, Loads, Named, Writes
from batching.api.ollama.writer import ChatAnswer, GenerateAnswer, OllamaAnswer, timestamp
from batching.api.responses import DeferredJSON, Json
from batching.text.embeddings import embed
from batching.text.replies import Replies
from batching.types.conversation import Conversation, RawPrompts

_VERSION = "0.33.0"  # of the Ollama whose API this follows: clients turn features on by it
_NEVER_S = 10**9


def ollama_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["Ollama"])

    async def unload(body: Loads) -> None:
        await engine.retire((await engine.describe(body.model)).name)

    async def move(body: Loads) -> str:
        """What a request does that asks for nothing."""
        await (unload(body) if body.unloads else engine.load(body.model))
        return "unload" if body.unloads else "load"

    def then_unloading(body: Loads, response: Response) -> Response:
        response.background = BackgroundTask(unload, body) if body.unloads else None
        return response

    def answer(kind: type[OllamaAnswer], body: Writes, asked: Conversation | RawPrompts | None) -> Response:
        name = body.model or engine.first_model

        async def moved() -> Json:
            return kind.line(name) | {"done": True, "done_reason": await move(body)}

        if asked is None:
            return DeferredJSON(moved)
        return then_unloading(body, kind(name, replies.reply(asked)).response(body.stream))

    @router.post("/chat")
    async def chat(body: ChatBody) -> Response:
        return answer(ChatAnswer, body, body.translate() if body.messages else None)

    @router.post("/generate")
    async def generate(body: GenerateBody) -> Response:
        asked = body.translate() if body.prompt or body.suffix or body.images else None
        if body.context and isinstance(asked, Conversation):
            asked = RawPrompts(((*body.context, *await replies.prompt_tokens(asked)),), asked.options)
        return answer(GenerateAnswer, body, asked)

    async def embedded(body: EmbedBody, normalize: bool) -> Json:
        head, began_ns = {"model": body.model or engine.first_model}, time.perf_counter_ns()
        if not body.input:
            await move(body)
            return {**head, "embeddings": []}
        result = await embed(
            replies,
            body.model,
            body.input,
            body.dimensions or None,
            body.truncate,
            normalize,
            body.rank,
            body.cache_salt,
        )
        counts = {"total_duration": time.perf_counter_ns() - began_ns, "prompt_eval_count": result.prompt_tokens}
        return {**head, "embeddings": [vector.tolist() for vector in result.vectors], **counts}

    @router.post("/embed")
    async def embed_all(body: EmbedBody) -> Response:
        return then_unloading(body, DeferredJSON(lambda: embedded(body, normalize=True)))

    @router.post("/embeddings")
    async def embed_one(body: EmbedBody) -> Response:
        async def first() -> Json:
            return {"embedding": next(iter((await embedded(body, normalize=False))["embeddings"]), [])}

        return then_unloading(body, DeferredJSON(first))

    @router.get("/tags")
    async def tags() -> Json:
        return {"models": await asyncio.to_thread(list, map(listed, await engine.models()))}

    @router.post("/show")
    async def show(body: Named) -> Json:
        return await asyncio.to_thread(shown, await engine.describe(body.model), replies)

    @router.get("/ps")
    async def running() -> Json:
        """The loaded models."""
        models, status, entries = await engine.models(), await engine.status(), []
        sizes = {each.name: each.weight_bytes + each.cache_bytes for each in status.models if each.state == "loaded"}
        on_cpu = {
            each.name: share.size_bytes for each in status.models for share in each.split if share.device == "cpu"
        }
        for model in models:
            if size := sizes.get(model.name):
                memory = {
                    "size": size,
                    "size_vram": 0 if status.devices[0].label == "cpu" else size - on_cpu.get(model.name, 0),
                }
                stay = {"expires_at": timestamp(time.time() + _NEVER_S), "context_length": model.context_tokens}
                entries.append(await asyncio.to_thread(listed, model) | memory | stay)
        return {"models": entries}

    @router.get("/version")
    async def version() -> Json:
        return {"version": _VERSION}

    return router
