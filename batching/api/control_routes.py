"""/load, /sleep and /unload: the routes that move models to and from the device."""

from fastapi import APIRouter, Depends
from pydantic import ConfigDict

from batching.api.engine_protocol import ServingEngine
from batching.settings import Record
from batching.types.caller import require_admin

_DONE = {"status": "ok"}


class ModelControlRequest(Record):
    """A ModelControlRequest names the model to load, put to sleep or unload."""

    model_config = ConfigDict(extra="forbid")  # a mistyped key would otherwise mean all models

    model: str | None = None


def control_routes(engine: ServingEngine) -> APIRouter:
    async def admins_only() -> None:
        require_admin("load, sleep or unload a model")

    router = APIRouter(tags=["Models"], dependencies=[Depends(admins_only)])

    @router.post("/load")
    async def load(body: ModelControlRequest | None = None) -> dict[str, str]:
        """Answers when the model is ready. Without a name, it loads the one that --model names."""
        await engine.load(body.model if body else None)
        return _DONE

    @router.post("/sleep")
    async def sleep(body: ModelControlRequest | None = None) -> dict[str, str]:
        """Moves the model, or all models, to host memory once the running requests have ended."""
        await engine.sleep(body.model if body else None)
        return _DONE

    @router.post("/unload")
    async def unload(body: ModelControlRequest | None = None) -> dict[str, str]:
        """Frees the model, or all models. Running replies finish with `canceled`, and waiting requests get 429."""
        await engine.unload(body.model if body else None)
        return _DONE

    return router
