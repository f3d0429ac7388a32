"""Batching, chunking, caching and preemption leave every token close to transformers' choice."""

import pytest

from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.settings import Sampling
from tests.support.batches import mixed_prompts, run_all
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing, random_model, reference_model, shortfall

BACKENDS = {"cpu": lambda: TorchBackend(Device()), "as a GPU": HarshBackend}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=16, max_position_embeddings=320)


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
