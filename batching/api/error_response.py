"""Turns an exception into a response, in the dialect of the path that was asked for."""

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from batching.api.anthropic import writer as anthropic
from batching.api.errors import describe_error
from batching.api.json_io import json_response
from batching.api.ollama import writer as ollama
from batching.api.openai import writer as openai


def error_response(scope: Scope, error: Exception) -> Response:
    info = describe_error(error)
    if scope["path"].startswith("/v1/messages"):
        body = anthropic.error_body(info)
    elif scope["path"].startswith("/api/"):
        body = ollama.error_body(info)
    else:
        body = openai.error_body(info)
    response = json_response(body, info.status)
    if isinstance(error, HTTPException) and error.headers:
        response.headers.update(error.headers)
    else:
        response.headers.update(info.headers)
    return response
