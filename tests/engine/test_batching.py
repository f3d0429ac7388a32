"""Batching, chunking, caching and preemption leave every token close to transformers' choice."""

import asyncio
import random

import pytest

from batching.engine.engine import Engine
from batching.registry.catalog import Catalog
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.settings import ModelSettings, Sampling, ServerSettings
from batching.types.request import Request
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing, random_model, reference_model, shortfall

BACKENDS = {"cpu": lambda: TorchBackend(Device()), "as a card": HarshBackend}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=16, max_position_embeddings=320)


def mixed_prompts(count, vocabulary, longest):
    dice = random.Random(0)
    stem = dice.choices(range(3, vocabulary), k=longest)
    lengths = [1, 16, 17, longest, *(dice.randrange(2, longest) for _ in range(count - 4))]
    return [stem[: length // 2] + dice.choices(range(3, vocabulary), k=length - length // 2) for length in lengths]


async def run_all(folder, backend, prompts, sampling, **settings):
    catalog = Catalog(folder / "none.json", ModelSettings(**{"dtype": "float32"} | settings), str(folder))
    engine = Engine(catalog, backend, ServerSettings())

    async def reply(index, prompt):
        request = Request(model, tuple(prompt), sampling, index, 20 + 2 * index, frozenset())
        return [token async for delta in engine.generate(request) for token in delta.tokens]

    async with engine.running():
        model = await engine.describe(None)  # once, so that the requests arrive in order
        replies = await asyncio.gather(*(reply(*numbered) for numbered in enumerate(prompts)))
        return replies, engine.model_manager.cores[model.weights].scheduler


@pytest.mark.parametrize("cache_tokens", [16384, 400])
@pytest.mark.parametrize("backend", BACKENDS)
async def test_32_greedy_requests_stay_close_to_transformers(backend, cache_tokens, folder):
    prompts, reference = mixed_prompts(32, 384, 200), reference_model(folder)
    replies, scheduler = await run_all(
        folder, BACKENDS[backend](), prompts, Sampling(temperature=0), cache_tokens=cache_tokens
    )
    assert [len(reply) for reply in replies] == list(range(20, 84, 2))
    assert max(shortfall(reference, *pair) for pair in zip(prompts, replies, strict=True)) < 0.001
    assert (scheduler.preemptions > 0) == (cache_tokens == 400)
    assert holds_nothing(scheduler)


async def test_a_seeded_reply_depends_neither_on_neighbours_nor_on_preemption(folder):
    prompts = mixed_prompts(12, 384, 40)
    sampling = Sampling(temperature=1, top_p=0.9, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.2)
    alone, _ = await run_all(folder, TorchBackend(Device()), prompts, sampling, cache_tokens=400, max_batch_size=1)
    crowded, scheduler = await run_all(folder, HarshBackend(), prompts, sampling, cache_tokens=160)
    assert scheduler.preemptions and crowded == alone
