"""Batches of mixed prompts, run through the engine."""

import asyncio
import dataclasses
import random

from batching.engine.engine import Engine
from batching.ops.kernels import REFERENCE_KERNELS
from batching.registry.catalog import Catalog
from batching.settings import ModelSettings, ServerSettings
from batching.types.request import Request


def mixed_prompts(count, vocabulary, longest):
    rng = random.Random(0)
    stem = rng.choices(range(3, vocabulary), k=longest)
    lengths = [1, 16, 17, longest, *(rng.randrange(2, longest) for _ in range(count - 4))]
    return [stem[: length // 2] + rng.choices(range(3, vocabulary), k=length - length // 2) for length in lengths]


async def run_all(folder, backend, prompts, sampling, **settings):
    catalog = Catalog(folder / "none.json", ModelSettings(**{"dtype": "float32"} | settings), str(folder))
    engine = Engine(catalog, backend, ServerSettings(speculation="off"))  # drafts go by timings, and save preemptions

    async def reply(index, prompt):
        request = Request(model, tuple(prompt), sampling, index, 20 + 2 * index, frozenset())
        return [token async for delta in engine.generate(request) for token in delta.tokens]

    async with engine.running():
        model = await engine.describe(None)  # once, so that the requests arrive in order
        replies = await asyncio.gather(*(reply(*numbered) for numbered in enumerate(prompts)))
        return replies, engine.model_manager.cores[model.weights].scheduler


def assert_nothing_stood_in(runner, caplog):
    assert not set(dataclasses.astuple(runner.kernels)) & set(dataclasses.astuple(REFERENCE_KERNELS))
    assert "SLOW PATH" not in caplog.text
    assert runner.graphs.replays > 0
