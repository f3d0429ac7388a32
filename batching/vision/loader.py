"""Fetches a conversation's images, and turns each into the pixels that a vision tower takes."""

import asyncio
import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from batching.vision.spec import ImageLayout

_MAX_CACHED_BYTES = 512 << 20
_MAX_CACHED_IMAGES = 1024

# It is passed in, because its module imports torch.
Preprocess = Callable[[StoredTower, Picture], Mapping[str, Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Pixels:
    """A Pixels holds one image's inputs to a vision tower, with the tokens that stand for it in a prompt."""

    layout: ImageLayout
    digest: bytes
    inputs: Mapping[str, Any]

    @classmethod
    def of(cls, processed: Mapping[str, Any], tower: StoredTower, scope: bytes) -> "Pixels":
        """The runner caches embeddings by this hash, so it covers the cache scope too."""
        inputs = {name: processed[name] for name in ("pixel_values", *tower.spec.inputs)}
        shapes = [array.shape for array in inputs.values()]
        digest = hashlib.sha256(scope + repr(shapes).encode())
        for array in inputs.values():
            digest.update(array.tobytes())
        return cls(tower.spec.layout(processed), digest.digest(), inputs)

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    @property
    def num_embeddings(self) -> int:
        return sum(part for part in self.layout if isinstance(part, int))


class _CacheKey(NamedTuple):
    """A _CacheKey identifies a preprocessed image."""

    tower: StoredTower
    scope: bytes
    file_hash: bytes


class ImageLoader:
    """An ImageLoader fetches and preprocesses the images of all requests, and caches the latest results.

    It decodes one image at a time, since one can take a gigabyte. Tenants are served round-robin, image by image.
    """

    def __init__(self, settings: ServerSettings, preprocess: Preprocess | None) -> None:
        self._settings = settings
        self._preprocess = preprocess
        self._cache: OrderedDict[_CacheKey, Pixels] = OrderedDict()
        self._executor = ThreadPoolExecutor(1, "images")
        self._tenant_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)  # each has one image in the executor's queue

    async def load(self, conversation: Conversation, model: ModelInfo, memory: Claim) -> None:
        """Gives each image its `pixels`, if the model has a tower. They are fetched every time, as they can change."""
        images = image_parts(conversation.messages)
        if not images:
            return
        tower = await asyncio.to_thread(find_tower, model.weights)
        if not isinstance(tower, StoredTower):
            return
        scope = cache_scope(current_caller().tenant, conversation.options.cache_salt)
        tokens = 0
        for number, image in enumerate(images, 1):
            if tokens >= model.context_tokens:  # before the others fill the memory
                raise ContextOverflow(tokens, model.context_tokens, f" up to image {number}")
            with _errors_name_image(number):
                file = await fetch(image.pop("url"), self._settings, memory)
                pixels = await self._pixels(file, tower, scope)
            image["pixels"] = pixels
            memory.add(-len(file))
            memory.take(pixels.size_bytes)
            tokens += pixels.num_embeddings

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def _pixels(self, file: bytes, tower: StoredTower, scope: bytes) -> Pixels:
        file_hash = await asyncio.to_thread(hashlib.sha256, file)
        key = _CacheKey(tower, scope, file_hash.digest())
        pixels = self._cache.get(key)
        if not pixels:
            async with self._tenant_locks[current_caller().tenant]:
                pixels = self._cache.get(key)  # a request before this one may have had the same image
                if not pixels:
                    decoding = self._executor.submit(self._decode_and_preprocess, file, tower, scope)
                    pixels = await asyncio.wrap_future(decoding)
        self._cache[key] = pixels
        self._cache.move_to_end(key)
        while self._is_cache_full():
            self._cache.popitem(last=False)
        return pixels

    def _is_cache_full(self) -> bool:
        cached_bytes = sum(pixels.size_bytes for pixels in self._cache.values())
        return cached_bytes > _MAX_CACHED_BYTES or len(self._cache) > _MAX_CACHED_IMAGES

    def _decode_and_preprocess(self, file: bytes, tower: StoredTower, scope: bytes) -> Pixels:
        assert self._preprocess
        picture = decode(file, self._settings.max_image_pixels)
        return Pixels.of(self._preprocess(tower, picture), tower, scope)


@contextmanager
def _errors_name_image(number: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"messages: Image {number} cannot be used: {error}", "messages") from None
