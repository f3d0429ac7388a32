"""Reads the parts of a message's content, which OpenAI's chats and responses write in nearly the same way."""

from collections.abc import Container

from batching.api.common.message_parts import TextOrImage, image_part
from batching.api.common.text_files import read_text_file

_TEXT_TYPES = {"", "text", "input_text", "output_text", "refusal"}


def read_file_part(filename: str, data_url: str) -> list[TextOrImage] | None:
    """The file's name and text, or None if it is no text file."""
    text = read_text_file(data_url)
    return None if text is None else [filename, text]


def read_content_part(
    part_type: str, text: str | None, image_url: str | None, media_types: Container[str]
) -> list[TextOrImage] | None:
    """The part's image and text, or None if it cannot be read.

    A part of an unknown type counts if it has a text. One of the route's `media_types` does not, as its media would
    be lost.
    """
    if image_url is not None:
        image = image_part(image_url)
        return [image, text] if text else [image]
    if text is None or part_type in media_types:
        return None
    if text or part_type in _TEXT_TYPES:
        return [text]
    return None
