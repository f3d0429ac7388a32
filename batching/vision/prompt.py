"""Images' markers in the messages that a template gets, and their places in the prompt."""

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

PLACEHOLDER = "[An image was here, which this model cannot see.]"


def image_marks(messages: Sequence[Message], model: ModelInfo) -> str:
    """The tokens with which images are written. A text that quotes one must not claim an image."""
    tower = find_tower(model.weights) if image_parts(messages) else None
    return tower.spec.frame.format(tower.spec.marker + tower.spec.filler) if isinstance(tower, StoredTower) else ""


def take_images(messages: Sequence[Message], model: ModelInfo) -> list[Message]:
    """The messages as the template is to get them."""
    images = image_parts(messages)
    if not images:
        return list(messages)
    tower = find_tower(model.weights)
    if isinstance(tower, StoredTower):
        reads_parts = not model.settings.template and _template_knows_images(model.weights)
        return [_for_vision(message, tower, reads_parts) for message in messages]
    questions = [message for message in messages if message["role"] == "user"]
    if image_parts([*questions[-1:], *(message for message in messages if message["role"] == "system")]):
        why = tower or "it has no vision tower (for GGUF, an mmproj file beside it)"
        raise InvalidRequest(f"messages: {model.name} takes only text, as {why}. Send it no image.", "messages")
    log.warning("%s takes only text, so %d earlier images became a placeholder.", model.name, len(images))
    return [_flattened(message, PLACEHOLDER, "\n") for message in messages]


def place_images(prompt: Prompt, messages: Sequence[Message], model: ModelInfo, tokenizer: Tokenizer) -> Prompt:
    """With each marker widened to its image's tokens. `ImageLoader` has given each image its `pixels`."""
    loaded = [part["pixels"] for part in image_parts(messages) if "pixels" in part]
    if not loaded:
        return prompt
    tower = find_tower(model.weights)
    assert isinstance(tower, StoredTower)
    marker, filler = map(tokenizer.backend.token_to_id, (tower.spec.marker, tower.spec.filler))
    marked = [place for place, token in enumerate(prompt.tokens) if token == marker]
    if len(marked) != len(loaded):
        raise InvalidRequest(
            f"The chat template wrote {len(marked)} of {tower.spec.marker} for {len(loaded)} images.", "messages"
        )
    if filler is None or filler >= model.vocabulary:  # Gemma 3's may have no embedding
        filler = tower.blank_token

    tokens, images = list(prompt.tokens[: marked[0]]), []
    for pixels, start, end in zip(loaded, marked, [*marked[1:], None], strict=True):
        places = []
        for part in pixels.layout:
            if isinstance(part, str):
                _append(tokens, tokenizer.encode(part), tokenizer)
            else:
                places.append(range(len(tokens), len(tokens) + part))
                tokens += [filler] * part
        images.append(Image(tuple(places), pixels.digest, pixels.inputs))
        _append(tokens, prompt.tokens[start + 1 : end], tokenizer)
    unsplit = tuple(place for image in images for place in image.places) if tower.two_way else ()
    return replace(prompt, tokens=tuple(tokens), images=tuple(images), unsplit=unsplit)


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part for content in contents for part in content if part["type"] == "image"]


def _flattened(message: Message, image: str, between: str = "") -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": between.join(part.get("text", image) for part in content)}


def _for_vision(message: Message, tower: StoredTower, reads_parts: bool) -> Message:
    """Templates that know images at all may still know them only in a user's turn."""
    marker, content = tower.spec.marker, message.get("content")
    if isinstance(content, list):
        message = message | {"content": [{"type": "image"} if part["type"] == "image" else part for part in content]}
    as_parts = reads_parts and message["role"] == "user"
    return message if as_parts else _flattened(message, tower.spec.frame.format(marker))


@lru_cache(maxsize=16)
def _template_knows_images(weights: ModelKey) -> bool:
    return "image" in open_source(weights.path).chat_templates.get("default", "")


def _append(tokens: list[int], more: Sequence[int], tokenizer: Tokenizer) -> None:
    """Gemma 3 puts newlines around an image, which merge with the text's own."""
    seam = b"".join(map(tokenizer.piece, (tokens[-1], more[0]))) if tokens and more else b""
    if set(seam) == set(b"\n"):
        tokens[-1:], more = tokenizer.encode(seam.decode()), more[1:]
    tokens += more
