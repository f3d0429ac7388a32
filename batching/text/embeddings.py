"""Embeddings: tokenizes the inputs, has the engine pool each into a vector, and applies the model's last layers."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from batching.checkpoint.embedder import Embedder
from batching.checkpoint.encoder import is_encoder
from batching.checkpoint.source import open_source
from batching.errors import ContextOverflow, InvalidRequest, ModelError
from batching.metrics.request_log import RequestRecord
from batching.settings import Sampling
from batching.text.input_processor import BYTES_PER_PROMPT_TOKEN
from batching.text.merge_streams import merge_streams
from batching.text.reply_generator import ReplyGenerator
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import RawPrompt
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import EngineClient, Request

Vectors = NDArray[np.float32]

_GREEDY = Sampling(temperature=0)
_MIN_NORM = np.float32(1e-12)
_FLOAT_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_LANGCHAIN_HINT = "LangChain's OpenAIEmbeddings sends OpenAI's own ids unless it has check_embedding_ctx_length=False."


@dataclass(frozen=True, slots=True)
class EmbeddingResult:
    """An EmbeddingResult holds a vector for each input, in their order."""

    vectors: list[Vectors]
    prompt_tokens: int


async def embed(
    replies: ReplyGenerator,
    name: str | None,
    inputs: Sequence[RawPrompt],
    dimensions: int | None = None,
    truncate: bool | int = False,
    normalize: bool = False,
    priority: int = 0,
    cache_salt: str = "",
) -> EmbeddingResult:
    """An input that is too long is an error, unless `truncate` is true or a count of tokens to cut it to.

    With `normalize`, vectors have length 1 even if the model's own do not.
    """
    with (
        replies.request_log.recording(name) as record,
        replies.concurrency.reserve(len(inputs)),
        replies.claim_memory() as memory,
    ):
        model = await replies.with_timeout(replies.engine.describe(name))
        record.model = model.name
        record.known = True
        if not model.pooling:
            problem = f"{model.name} writes text, and is no embedding model: its files name no pooling."
            raise InvalidRequest(f"model: {problem}", "model")

        def build_requests() -> list[Request]:
            requests = _build_requests(model, replies.tokenizer_for(model.weights), inputs, truncate)
            return [replace(request, priority=priority, cache_salt=cache_salt) for request in requests]

        requests = await asyncio.to_thread(build_requests)
        record.choices = len(requests)
        record.prompt_tokens = sum(len(request.prompt) for request in requests)
        memory.take(BYTES_PER_PROMPT_TOKEN * record.prompt_tokens)
        if not requests:
            return EmbeddingResult([], 0)

        pooled = [b""] * len(requests)
        streams = [_pool(replies.engine, index, request, record) for index, request in enumerate(requests)]
        async with aclosing(merge_streams(streams)) as merged:
            while result := await replies.with_timeout(anext(merged, None)):
                index, vector = result
                pooled[index] = vector
        vectors = await asyncio.to_thread(_postprocess, model, pooled, dimensions, normalize)
        return EmbeddingResult(list(vectors), record.prompt_tokens)


def _build_requests(
    model: ModelInfo, tokenizer: Tokenizer, inputs: Sequence[RawPrompt], truncate: bool | int
) -> list[Request]:
    config = _read_config(model.weights)
    embedder: Embedder = config["embedder"]
    has_encoder = is_encoder(config)
    # A decoder needs a position for the token that ends the request.
    max_tokens = model.context_tokens if has_encoder else model.context_tokens - 1
    kept_tokens = max_tokens if isinstance(truncate, bool) else min(max_tokens, truncate)

    opening, closing = _surrounding_special_tokens(tokenizer)
    special_count = len(opening) + len(closing)
    if kept_tokens <= special_count:
        problem = f"It must exceed the model's {special_count} special tokens."
        raise InvalidRequest(f"truncate_prompt_tokens: {problem}", "truncate_prompt_tokens")

    def tokenize(text: str) -> tuple[int, ...]:
        text = embedder["prefix"] + text
        if embedder["lowercases"]:
            text = text.lower()
        if truncate:
            text = text[: tokenizer.overflow_offset(text, kept_tokens)]
            return opening + tokenizer.encode(text)[: kept_tokens - special_count] + closing
        tokenizer.reject_far_too_long(text, max_tokens)
        return opening + tokenizer.encode(text) + closing

    requests = []
    for index, raw in enumerate(inputs):
        if isinstance(raw, str):
            tokens = tokenize(raw)
        elif truncate:
            tokens = raw[:kept_tokens]
        else:
            tokens = raw
        _check_input(index, tokens, max_tokens, model)
        needs_one_step = has_encoder or model.pooling != "last"  # a chunked prefill would not see all positions
        request = Request(
            model=model,
            prompt=tokens,
            sampling=_GREEDY,
            seed=0,
            max_tokens=1,
            end_tokens=frozenset(),
            bidirectional_spans=(range(len(tokens)),) if needs_one_step else (),
            pooling=model.pooling,
        )
        requests.append(request)
    return requests


def _surrounding_special_tokens(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those that the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
    sample = tokenizer.backend.encode("a")
    text_positions = [position for position, is_special in enumerate(sample.special_tokens_mask) if not is_special]
    return tuple(sample.ids[: text_positions[0]]), tuple(sample.ids[text_positions[-1] + 1 :])


def _check_input(index: int, tokens: tuple[int, ...], max_tokens: int, model: ModelInfo) -> None:
    if not tokens:
        raise InvalidRequest(f"input.{index}: It is empty.", "input")
    for token in tokens:
        if not 0 <= token < model.vocab_size:
            problem = f"Token id {token} is outside 0 to {model.vocab_size - 1}."
            raise InvalidRequest(f"input.{index}: {problem} {_LANGCHAIN_HINT}", "input")
    if len(tokens) > max_tokens:
        raise ContextOverflow(len(tokens), max_tokens, f" (input {index}), and truncation is off")


async def _pool(
    engine: EngineClient, index: int, request: Request, record: RequestRecord
) -> AsyncGenerator[tuple[int, bytes], None]:
    """Yields the input's index once, with its pooled vector."""
    async with aclosing(engine.generate(request)) as deltas:
        delta = await anext(deltas)
    record.begin_prompt(delta)
    record.finishes.append("stop")
    yield index, delta.vector


def _postprocess(model: ModelInfo, pooled: list[bytes], dimensions: int | None, normalize: bool) -> Vectors:
    """Applies the model's dense layers, cuts the vectors to `dimensions`, and normalizes them."""
    embedder: Embedder = _read_config(model.weights)["embedder"]
    vectors: Vectors = np.stack([np.frombuffer(vector, np.float32) for vector in pooled])
    for file, has_tanh in embedder["dense"]:
        weight, bias = _read_dense_layer(model.weights.path / file, model.weights.stamp)
        vectors = vectors @ weight.T + bias
        if has_tanh:
            vectors = np.tanh(vectors)
    if not np.isfinite(vectors).all():
        raise ModelError("The model's vectors are not finite. If it runs in float16, try another --dtype.")
    if dimensions and dimensions > vectors.shape[1]:
        raise InvalidRequest(f"dimensions: The vectors of {model.name} have only {vectors.shape[1]}.", "dimensions")
    vectors = vectors[:, :dimensions]
    if embedder["normalizes"]:
        vectors = _normalized(vectors)
    if not dimensions:  # sentence-transformers cuts after its last module, and does not normalize again
        vectors = vectors[:, : embedder["dimensions"]]
    return _normalized(vectors) if normalize else vectors


def _normalized(vectors: Vectors) -> Vectors:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    unit: Vectors = vectors / np.maximum(norms, _MIN_NORM)
    return unit


@lru_cache(maxsize=16)
def _read_config(weights: ModelKey) -> dict[str, Any]:
    return open_source(weights.path).config


@lru_cache(maxsize=4)
def _read_dense_layer(path: Path, stamp: int) -> tuple[Vectors, Vectors]:
    """Its weight and its bias. `stamp` only keeps the cache from serving a file that has changed."""
    try:
        tensors = {name: _as_float32(tensor) for name, tensor in deserialize(path.read_bytes())}
        return tensors["linear.weight"], tensors.get("linear.bias", np.zeros(1, np.float32))
    except (OSError, SafetensorError, KeyError) as error:
        raise ModelError(f"Cannot read a dense layer of floats from {path}: {error}") from None


def _as_float32(tensor: dict[str, Any]) -> Vectors:
    if tensor["dtype"] == "BF16":  # which numpy lacks: it is the upper half of a float32
        values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]]).astype(np.float32)
    return values.reshape(tensor["shape"])
