"""JSON as every route writes and reads it."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

# ASCII output: some clients split a stream's lines at U+2028 too, and half a character cannot be encoded.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def json_response(body: Any, status: int = 200) -> Response:
    return Response(to_json(body), status, media_type="application/json")


def parse_json_object(text: str) -> Json | None:
    """None if the text is anything but a JSON object."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
