"""An error as a response, in the dialect of the path that was asked for."""

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from batching.api.anthropic import writer as anthropic
from batching.api.errors import classify
from batching.api.ollama import writer as ollama
from batching.api.openai import writer as openai
from batching.api.responses import json_response

# By the start of the path. The first match counts.
_ERROR_BODIES = {"/v1/messages": anthropic.error_body, "/api/": ollama.error_body, "": openai.error_body}


def refusal(scope: Scope, error: Exception) -> Response:
    failure = classify(error)
    error_body = next(shape for start, shape in _ERROR_BODIES.items() if scope["path"].startswith(start))
    response = json_response(error_body(failure), failure.status)
    response.headers.update((isinstance(error, HTTPException) and error.headers) or failure.headers)
    return response
