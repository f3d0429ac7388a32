"""/v1/embeddings."""

import asyncio
import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field, StrictInt

from batching.api.common.message_parts import Lenient
from batching.api.common.request_fields import Queued
from batching.api.engine_protocol import Serving
from batching.api.responses import to_json, while_connected
from batching.text.embeddings import Embedded, embed
from batching.text.replies import Replies

_Input = str | list[StrictInt]


def _as_inputs(given: Any) -> Any:
    return given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]


class EmbeddingsBody(Lenient, Queued):
    model: str | None = None
    """By default, the one that --model names."""
    input: Annotated[list[_Input], BeforeValidator(_as_inputs, json_schema_input_type=_Input | list[_Input])]
    """Text or token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keep only this many of each vector's first numbers."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Cut each input to this many tokens; -1 is the model's context."""
    normalize: Literal[True] | None = None
    """Give the vectors a length of 1, even if the model's own do not have it."""
    add_special_tokens: Literal[True] = True


def embeddings_routes(engine: Serving, replies: Replies) -> APIRouter:
    router = APIRouter()

    @router.post("/embeddings")
    async def embeddings(body: EmbeddingsBody, request: Request) -> Response:
        inputs = [each if isinstance(each, str) else tuple(each) for each in body.input]
        cut, written = body.truncate_prompt_tokens, list[bytes]()
        truncate = False if cut is None else True if cut == -1 else cut

        async def work() -> None:
            embedded = await embed(
                replies, body.model, inputs, body.dimensions, truncate, bool(body.normalize), body.rank, body.cache_salt
            )
            name = body.model or engine.first_model
            written.append(await asyncio.to_thread(_write, embedded, name, body.encoding_format))

        await while_connected(work(), request.receive)
        return Response(b"".join(written), media_type="application/json")

    return router


def _write(embedded: Embedded, name: str | None, encoding: str) -> bytes:
    """One vector at a time, since the encoder holds the GIL and a large answer would stop every stream."""
    items = []
    for index, vector in enumerate(embedded.vectors):
        shown = base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
        items.append(to_json({"object": "embedding", "index": index, "embedding": shown}))
    usage = to_json({"prompt_tokens": embedded.prompt_tokens, "total_tokens": embedded.prompt_tokens})
    return f'{{"object":"list","model":{to_json(name)},"usage":{usage},"data":[{",".join(items)}]}}'.encode()
