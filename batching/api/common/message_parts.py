"""Builds a message's content as chat templates take it, whichever dialect sent it."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from pydantic import BeforeValidator

from batching.api.common.unknown_fields import log_ignored
from batching.api.json_io import Json
from batching.errors import InvalidRequest

TextOrImage = str | Json  # a text, or an `image_part`


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image", "url": url}


def inline_image_part(data: str) -> Json:
    """From a data URL, or the bare base64 that Ollama's clients send."""
    url = data if data.startswith("data:") else f"data:image/*;base64,{data}"
    return image_part(url)


# A plain string stands for a list of one text part.
STRING_AS_PARTS = BeforeValidator(lambda value: [text_part(value)] if isinstance(value, str) else value)


def string_as_user_message(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def placeholder_for(content_type: str, refuse_in: str | None) -> str:
    """The text in place of content that no model here reads.

    In the history such content must not end the conversation. In the question itself it is an error, and `refuse_in`
    names the request's field.
    """
    if refuse_in:
        problem = f"Content of the type {content_type} is not supported. Send text, images, or text files as data."
        raise InvalidRequest(f"{refuse_in}: {problem}", refuse_in)
    log_ignored("content type", content_type)
    return f"[{content_type} left out]"


def message_content(items: Iterable[TextOrImage], separator: str = "\n\n") -> str | list[Json]:
    """One string, unless there are images. Templates put nothing between parts, so neighbouring texts become one."""
    kept = [item for item in items if item]
    texts = [item for item in kept if isinstance(item, str)]
    if len(texts) == len(kept):
        return separator.join(texts)
    parts: list[Json] = []
    for is_text, run in groupby(kept, key=lambda item: isinstance(item, str)):
        if is_text:
            parts.append(text_part(separator.join(map(str, run))))
        else:
            parts += (image for image in run if isinstance(image, dict))
    return parts


def as_parts(items: Iterable[TextOrImage]) -> list[Json]:
    return [text_part(item) if isinstance(item, str) else item for item in items]
