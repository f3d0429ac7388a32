"""Errors become HTTP here, once. A dialect only chooses the shape of the body."""

from dataclasses import dataclass

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from batching.errors import (
    BatchingError,
    ContextOverflow,
    Forbidden,
    InvalidRequest,
    NotFound,
    QueueFull,
    SwapTimeout,
    TimedOut,
    Unavailable,
    UnknownModel,
    Unloaded,
)
from batching.settings import explain

# The first match counts.
_STATUSES: dict[type[BatchingError], tuple[int, str | None]] = {
    ContextOverflow: (400, "context_length_exceeded"),
    InvalidRequest: (400, None),
    Forbidden: (403, "forbidden"),
    NotFound: (404, "not_found"),
    UnknownModel: (404, "model_not_found"),
    TimedOut: (408, "timeout"),
    QueueFull: (429, "queue_full"),
    Unloaded: (429, "model_unloaded"),
    SwapTimeout: (503, "swap_timeout"),
    Unavailable: (503, "unavailable"),
    BatchingError: (500, "model_error"),
}
_CODES = {401: "invalid_api_key", 408: "timeout", 413: "request_too_large"}


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    message: str
    code: str | None = None
    field: str | None = None
    cause: BatchingError | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "5"} if self.status == 503 or isinstance(self.cause, QueueFull) else {}


def classify(error: Exception) -> Failure:
    if isinstance(error, BatchingError):
        status, code = next(answer for kind, answer in _STATUSES.items() if isinstance(error, kind))
        return Failure(status, str(error), code, error.field if isinstance(error, InvalidRequest) else None, error)
    if isinstance(error, RequestValidationError):
        problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()[:3]]  # without "body"
        if (first := problems[0])["type"] == "json_invalid":
            return Failure(400, f"The body is not valid JSON, at character {first['loc'][0]}: {first['ctx']['error']}.")
        if not first["loc"]:
            return Failure(400, "The body must be a JSON object.")
        return Failure(400, "; ".join(map(explain, problems)), field=str(first["loc"][0]))
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail, _CODES.get(error.status_code))
    return Failure(500, f"The server failed on this request: {type(error).__name__}: {error}")
