"""Fetches a conversation's images, and turns each into the pixels that a vision tower takes."""

import asyncio
import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image as Picture

from batching.budget import Claim
from batching.errors import ContextOverflow, InvalidRequest
from batching.settings import ServerSettings
from batching.types.caller import current_caller
from batching.types.conversation import Conversation
from batching.types.model import ModelInfo
from batching.types.request import cache_scope
from batching.vision.checkpoint.find import find_tower
from batching.vision.checkpoint.stored import StoredTower
from batching.vision.decode import decode
from batching.vision.fetch import fetch
from batching.vision.prompt import image_parts
from batching.vision.spec import Layout

_KEPT_BYTES, _KEPT_IMAGES = 512 << 20, 1024

# It comes from a layer that may import transformers.
Preprocess = Callable[[StoredTower, Picture], Mapping[str, Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Pixels:
    """These are one image's inputs to a vision tower, with the tokens that stand for it in a prompt."""

    layout: Layout
    digest: bytes
    inputs: Mapping[str, Any]

    @classmethod
    def of(cls, results: Mapping[str, Any], tower: StoredTower, scope: bytes) -> "Pixels":
        """The runner keeps embeddings by digest, so that holds the scope too."""
        inputs = {name: results[name] for name in ("pixel_values", *tower.spec.inputs)}
        digest = hashlib.sha256(scope + repr([array.shape for array in inputs.values()]).encode())
        for array in inputs.values():
            digest.update(array.tobytes())
        return cls(tower.spec.layout(results), digest.digest(), inputs)

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


class ImageLoader:
    """The loader decodes one image at a time, since one can take a gigabyte. Tenants take turns, image by image."""

    def __init__(self, settings: ServerSettings, preprocess: Preprocess | None) -> None:
        self._settings, self._preprocess = settings, preprocess
        self._recent: OrderedDict[tuple[StoredTower, bytes, bytes], Pixels] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "images")
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)  # a tenant has one image in the thread's queue

    async def load(self, asked: Conversation, model: ModelInfo, memory: Claim) -> None:
        """Gives each image its `pixels`, if the model can see. They are fetched every time, as they can change."""
        images = image_parts(asked.messages)
        tower = await asyncio.to_thread(find_tower, model.weights) if images else None
        if not isinstance(tower, StoredTower):
            return
        scope, tokens = cache_scope(current_caller().tenant, asked.options.cache_salt), 0
        for number, image in enumerate(images, 1):
            if tokens >= model.context_tokens:  # before the others fill the memory
                raise ContextOverflow(tokens, model.context_tokens, f" up to image {number}")
            with _naming(number):
                file = await fetch(image.pop("url"), self._settings, memory)
                image["pixels"] = pixels = await self._pixels(file, tower, scope)
            memory.add(-len(file))
            memory.take(pixels.size_bytes)
            tokens += sum(part for part in pixels.layout if isinstance(part, int))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _pixels(self, file: bytes, tower: StoredTower, scope: bytes) -> Pixels:
        key = tower, scope, (await asyncio.to_thread(hashlib.sha256, file)).digest()
        pixels = self._recent.get(key)
        if not pixels:
            async with self._turns[current_caller().tenant]:
                pixels = self._recent.get(key)  # a request before this one may have had the same image
                if not pixels:
                    decoding = self._thread.submit(self._process, file, tower, scope)
                    pixels = await asyncio.wrap_future(decoding)
        self._recent[key] = pixels
        self._recent.move_to_end(key)
        while sum(each.size_bytes for each in self._recent.values()) > _KEPT_BYTES or len(self._recent) > _KEPT_IMAGES:
            self._recent.popitem(last=False)
        return pixels

    def _process(self, file: bytes, tower: StoredTower, scope: bytes) -> Pixels:
        assert self._preprocess
        return Pixels.of(self._preprocess(tower, decode(file, self._settings.max_image_pixels)), tower, scope)


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"messages: Image {number} cannot be used: {error}", "messages") from None
