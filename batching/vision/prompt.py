"""Puts a conversation's images into its prompt. A conversation without images never gets here.

Before the chat template runs, each image becomes a marker token. Afterwards each marker is expanded to the image's
placeholder tokens, whose embeddings the vision tower supplies.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.text.prompt import Prompt
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import Image
from batching.vision.checkpoint.find import find_tower
from batching.vision.checkpoint.stored import StoredTower

log = logging.getLogger(__name__)

UNSEEN_IMAGE_TEXT = "[An image was here, which this model cannot see.]"


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [part for content in contents for part in content if part["type"] == "image"]


def image_markers(model: ModelInfo) -> str:
    """All the tokens with which this model's images are written. A text that quotes one must not claim an image."""
    tower = find_tower(model.weights)
    if not isinstance(tower, StoredTower):
        return ""
    return tower.spec.frame.format(tower.spec.image_token + tower.spec.placeholder_token)


def replace_images_with_markers(messages: Sequence[Message], model: ModelInfo) -> list[Message]:
    """The messages as the chat template is to get them.

    A model without a vision tower refuses an image in the system prompt or the last user's message. Earlier images
    become a remark, so that a conversation can move to such a model.
    """
    tower = find_tower(model.weights)
    if isinstance(tower, StoredTower):
        template_writes_markers = not model.settings.template and _template_mentions_images(model.weights)
        return [_with_markers(message, tower, template_writes_markers) for message in messages]

    user_messages = [message for message in messages if message["role"] == "user"]
    system_messages = [message for message in messages if message["role"] == "system"]
    if image_parts(user_messages[-1:] + system_messages):
        reason = tower or "it has no vision tower (for GGUF, an mmproj file beside it)"
        raise InvalidRequest(f"messages: {model.name} takes only text, as {reason}. Send it no image.", "messages")
    image_count = len(image_parts(messages))
    log.warning("%s takes only text, so %d earlier images became a placeholder.", model.name, image_count)
    return [_as_plain_text(message, UNSEEN_IMAGE_TEXT, separator="\n") for message in messages]


def expand_image_tokens(prompt: Prompt, messages: Sequence[Message], model: ModelInfo, tokenizer: Tokenizer) -> Prompt:
    """Replaces each marker with its image's tokens. `ImageLoader` must have given each image its `pixels`."""
    loaded = [part["pixels"] for part in image_parts(messages) if "pixels" in part]
    if not loaded:
        return prompt
    tower = find_tower(model.weights)
    assert isinstance(tower, StoredTower)

    marker = tokenizer.backend.token_to_id(tower.spec.image_token)
    marker_positions = [position for position, token in enumerate(prompt.tokens) if token == marker]
    if len(marker_positions) != len(loaded):
        problem = (
            f"The chat template wrote {len(marker_positions)} of {tower.spec.image_token} for {len(loaded)} images."
        )
        raise InvalidRequest(problem, "messages")
    filler = tokenizer.backend.token_to_id(tower.spec.placeholder_token)
    if filler is None or filler >= model.vocab_size:  # Gemma 3's may have no embedding
        filler = tower.pad_token

    tokens = list(prompt.tokens[: marker_positions[0]])
    images = []
    text_ends = [*marker_positions[1:], len(prompt.tokens)]
    for pixels, marker_position, text_end in zip(loaded, marker_positions, text_ends, strict=True):
        spans = []
        for part in pixels.layout:  # text, or a count of placeholder tokens
            if isinstance(part, str):
                _append_text_tokens(tokens, tokenizer.encode(part), tokenizer)
            else:
                spans.append(range(len(tokens), len(tokens) + part))
                tokens += [filler] * part
        images.append(Image(tuple(spans), pixels.digest, pixels.inputs))
        _append_text_tokens(tokens, prompt.tokens[marker_position + 1 : text_end], tokenizer)
    bidirectional_spans = tuple(span for image in images for span in image.spans) if tower.bidirectional else ()
    return replace(prompt, tokens=tuple(tokens), images=tuple(images), bidirectional_spans=bidirectional_spans)


def _with_markers(message: Message, tower: StoredTower, template_writes_markers: bool) -> Message:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    bare_parts = [{"type": "image"} if part["type"] == "image" else part for part in content]
    message = message | {"content": bare_parts}
    # A template that knows images at all may still know them only in a user's turn.
    if template_writes_markers and message["role"] == "user":
        return message
    return _as_plain_text(message, tower.spec.frame.format(tower.spec.image_token))


def _as_plain_text(message: Message, image_text: str, separator: str = "") -> Message:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return message | {"content": separator.join(part.get("text", image_text) for part in content)}


@lru_cache(maxsize=16)
def _template_mentions_images(weights: ModelKey) -> bool:
    return "image" in open_source(weights.path).chat_templates.get("default", "")


def _append_text_tokens(tokens: list[int], new_tokens: Sequence[int], tokenizer: Tokenizer) -> None:
    """Gemma 3 puts newlines around an image, which merge with the text's own."""
    if tokens and new_tokens:
        boundary = tokenizer.piece(tokens[-1]) + tokenizer.piece(new_tokens[0])
        if set(boundary) == set(b"\n"):
            tokens[-1:] = tokenizer.encode(boundary.decode())
            new_tokens = new_tokens[1:]
    tokens += new_tokens
