"""Texts in, vectors out."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from batching.checkpoint.source import open_source
from batching.errors import ContextOverflow, InvalidRequest, ModelError
from batching.metrics.request_log import RequestRecord
from batching.registry.embedder import Embedder
from batching.registry.encoder import is_encoder
from batching.settings import Sampling
from batching.text.merge import merge
from batching.text.replies import Replies
from batching.text.requests import BYTES_A_TOKEN
from batching.text.tokenizer import Tokenizer
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import Request

Input = str | tuple[int, ...]
Vectors = NDArray[np.float32]

_GREEDY = Sampling(temperature=0)
_FOREIGN_IDS = "LangChain's OpenAIEmbeddings sends OpenAI's own ids unless it has check_embedding_ctx_length=False."


@dataclass(frozen=True, slots=True)
class Embedded:
    vectors: list[Vectors]
    prompt_tokens: int


async def embed(
    replies: Replies,
    name: str | None,
    inputs: Sequence[Input],
    dimensions: int | None = None,
    truncate: bool | int = False,
    normalize: bool = False,
    priority: int = 0,
    cache_salt: str = "",
) -> Embedded:
    """An input that is too long is an error, unless `truncate` is true or a count of tokens to cut it to.

    With `normalize`, vectors have length 1 even if the model's own do not.
    """
    with (
        replies.requests.recording(name) as record,
        replies.places.holding(len(inputs)),
        replies.claim_memory() as memory,
    ):
        model = await replies.in_time(replies.engine.describe(name))
        record.model, record.known = model.name, True
        if not model.pooling:
            raise InvalidRequest(
                f"model: {model.name} writes text, and is no embedding model: its files name no pooling.", "model"
            )
        requests = await asyncio.to_thread(lambda: _requests(model, replies.tokenizer(model.weights), inputs, truncate))
        requests = [replace(each, priority=priority, cache_salt=cache_salt) for each in requests]
        record.choices, record.prompt_tokens = len(requests), sum(len(request.prompt) for request in requests)
        memory.take(BYTES_A_TOKEN * record.prompt_tokens)
        pooled = [b""] * len(requests)
        async with aclosing(merge([_pool(replies, *each, record) for each in enumerate(requests)])) as progress:
            while done := await replies.in_time(anext(progress, None)):
                pooled[done[0]] = done[1]
        vectors = await asyncio.to_thread(_finish, model, pooled, dimensions, normalize) if pooled else ()
        return Embedded(list(vectors), record.prompt_tokens)


async def _pool(
    replies: Replies, index: int, request: Request, record: RequestRecord
) -> AsyncGenerator[tuple[int, bytes], None]:
    async with aclosing(replies.engine.generate(request)) as deltas:
        delta = await anext(deltas)
    record.begin_prompt(delta)
    record.finishes.append("stop")
    yield index, delta.vector


def _requests(model: ModelInfo, tokenizer: Tokenizer, inputs: Sequence[Input], truncate: bool | int) -> list[Request]:
    embedder, encoder = _describe(model.weights)
    sample = tokenizer.backend.encode("a")
    own = [place for place, special in enumerate(sample.special_tokens_mask) if not special]
    opening, closing = tuple(sample.ids[: own[0]]), tuple(sample.ids[own[-1] + 1 :])
    limit = model.context_tokens - (not encoder)  # a decoder needs a place for the token that ends the request
    cut = limit if isinstance(truncate, bool) else min(limit, truncate)
    if cut <= len(opening + closing):
        message = f"truncate_prompt_tokens: It must exceed the model's {len(opening + closing)} special tokens."
        raise InvalidRequest(message, "truncate_prompt_tokens")

    requests = []
    for index, given in enumerate(inputs):
        if isinstance(given, str):
            text = embedder["prefix"] + given
            text = text.lower() if embedder["lowercases"] else text
            if truncate:
                text = text[: tokenizer.reach(text, cut)]
            else:
                tokenizer.check_reach(text, limit)
            words = tokenizer.encode(text)
            tokens = opening + words[: cut - len(opening + closing) if truncate else None] + closing
        else:
            tokens = given[: cut if truncate else None]
        if not tokens:
            raise InvalidRequest(f"input.{index}: It is empty.", "input")
        if outside := [token for token in tokens if not 0 <= token < model.vocabulary]:
            problem = f"Token id {outside[0]} is outside 0 to {model.vocabulary - 1}."
            raise InvalidRequest(f"input.{index}: {problem} {_FOREIGN_IDS}", "input")
        if len(tokens) > limit:
            raise ContextOverflow(len(tokens), limit, f" (input {index}), and truncation is off")
        unsplit = (range(len(tokens)),) if encoder or model.pooling != "last" else ()
        requests.append(Request(model, tokens, _GREEDY, 0, 1, frozenset(), unsplit=unsplit, pooling=model.pooling))
    return requests


def _finish(model: ModelInfo, pooled: list[bytes], dimensions: int | None, normalize: bool) -> Vectors:
    embedder, _ = _describe(model.weights)
    vectors: Vectors = np.stack([np.frombuffer(each, np.float32) for each in pooled])
    for file, has_tanh in embedder["dense"]:
        weight, bias = _read_dense(model.weights.path / file, model.weights.stamp)
        vectors = np.tanh(vectors @ weight.T + bias) if has_tanh else vectors @ weight.T + bias
    if not np.isfinite(vectors).all():
        raise ModelError("The model's vectors are not finite. If it runs in float16, try another --dtype.")
    if dimensions and dimensions > vectors.shape[1]:
        raise InvalidRequest(f"dimensions: The vectors of {model.name} have only {vectors.shape[1]}.", "dimensions")
    vectors = vectors[:, :dimensions]
    if normalize or embedder["normalizes"]:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return vectors


@lru_cache(maxsize=16)
def _describe(weights: ModelKey) -> tuple[Embedder, bool]:
    config = open_source(weights.path).config
    return config["embedder"], is_encoder(config)


@lru_cache(maxsize=4)
def _read_dense(path: Path, stamp: int) -> tuple[Vectors, Vectors]:
    try:
        tensors = {name: tensor.astype(np.float32) for name, tensor in load_file(path).items()}
        return tensors["linear.weight"], tensors.get("linear.bias", np.zeros(1, np.float32))
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise ModelError(f"Cannot read a dense layer of float16 or float32 from {path}: {error}") from None
