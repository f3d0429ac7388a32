"""The application: every dialect's routes, and the server's own."""

import asyncio

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from batching import __version__
from batching.api.anthropic.routes import anthropic_routes
from batching.api.auth import refusing_other_sites, requiring_keys
from batching.api.client_limits import drop_stalled_readers, limit_bodies, limit_connections_per_tenant
from batching.api.control_routes import control_routes
from batching.api.engine_protocol import Serving
from batching.api.error_response import refusal
from batching.api.key_file import Keyring
from batching.api.ollama.routes import ollama_routes
from batching.api.openai.files import file_routes
from batching.api.openai.fine_tuning import fine_tuning_routes
from batching.api.openai.routes import openai_routes
from batching.api.openai_responses.routes import responses_routes
from batching.api.status_routes import watch_routes
from batching.api.token_routes import token_routes
from batching.errors import BatchingError
from batching.finetune.jobs import Jobs
from batching.metrics.status_feed import JobsProgress
from batching.settings import ServerSettings
from batching.text.replies import Replies


def create_app(
    engine: Serving,
    replies: Replies,
    tuning: APIRouter,
    progress: JobsProgress,
    ready: asyncio.Event,
    settings: ServerSettings,
    keyring: Keyring,
    on_loopback: bool,
) -> ASGIApp:
    dialects = openai_routes, responses_routes, anthropic_routes, ollama_routes, token_routes
    own = control_routes(engine), watch_routes(engine, replies.requests, ready, progress, keyring)
    app = unguarded_app(*(routes(engine, replies) for routes in dialects), tuning, *own)

    # From the inside out. CORS lies around the keys, since a preflight has none and a page must be able to read a 401.
    guarded = limit_bodies(limit_connections_per_tenant(app, settings.max_connections), settings)
    guarded = drop_stalled_readers(guarded, settings.timeout)
    if keyring.is_in_use:
        guarded = requiring_keys(guarded, keyring)
    if settings.cors:
        guarded = CORSMiddleware(guarded, settings.cors, ["*"], ["*"], expose_headers=["Retry-After"])
    return guarded if keyring.is_in_use else refusing_other_sites(guarded, settings, on_loopback)


def tuning_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter()
    for routes in (file_routes, fine_tuning_routes):
        router.include_router(routes(jobs))
    return router


def unguarded_app(*routers: APIRouter) -> ASGIApp:
    app = FastAPI(title="batching", version=__version__, redoc_url=None)
    for router in routers:
        app.include_router(router)
    for kind in (BatchingError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_failure)
    return app


async def _answer_failure(request: Request, error: Exception) -> Response:
    return refusal(request.scope, error)
