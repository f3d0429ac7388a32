"""Seeded random use of the engine. Timing varies the order of events, but every order must pass."""

import asyncio
import random
from contextlib import aclosing

import pytest

from batching.engine.engine import Engine
from batching.errors import SwapTimeout, Unloaded
from batching.registry.catalog import Catalog
from batching.registry.store import Entry
from batching.runtime.device import Device
from batching.settings import ModelSettings, Sampling, ServerSettings
from batching.types.request import Request
from tests.support.devices import SmallGPU
from tests.support.direct import holds_nothing, load, logits_at
from tests.support.files import edit_weights, register, variant
from tests.support.gated import GatedBackend
from tests.support.server import PATIENCE_S

MIB = 1 / 1024  # in GiB
FLAGS = {"dtype": "float32", "embeddings": "device", "max_seq_len": 128}
OPENING = random.Random(0).choices(range(3, 300), k=34)
PROMPTS = [(*OPENING, *[last] * (3 * last)) for last in range(3, 9)]
SEEDS, ACTIONS = range(1), 35
CASES = {
    "one at a time": (None, {"max_loaded_models": 1, "swap_wait": 0, "sleep_memory": 3 * MIB}),
    "two on a CPU": (None, {"max_loaded_models": 2, "swap_wait": 0.01, "idle_timeout": 0.02, "swap_timeout": 0.2}),
    "two on a GPU": (7, {"swap_wait": 0, "sleep_memory": 6 * MIB, "cache_dir_size": MIB, "prompt_cache_memory": 0}),
    "three on a GPU": (12, {"swap_wait": 0.01, "idle_timeout": 0.05, "prompt_cache_memory": MIB / 4}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The registry, and each model's logprobs after each prompt. They differ in their keys, and so in their pages."""
    folder, expected = tmp_path_factory.mktemp("stress"), {}
    for name, gain in zip("abc", (1, 0.5, -1), strict=True):

        def edit(tensors, gain=gain):
            tensors["model.layers.0.self_attn.k_proj.weight"] *= gain

        register(folder / "registry.json", name, Entry(model_dir=edit_weights(variant(folder / name), edit)))
        runner = load(folder / name, **FLAGS)
        expected |= {(name, each): logits_at(runner, each, [len(each)])[0].log_softmax(0) for each in PROMPTS}
    return folder / "registry.json", expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", CASES)
async def test_whatever_the_order_requests_end_rightly_and_memory_comes_back(case, seed, models, tmp_path, caplog):
    (registry, expected), (gpu_mib, settings), rng = models, CASES[case], random.Random(f"{case} {seed}")
    catalog = Catalog(registry, ModelSettings(**FLAGS, cache_tokens=None if gpu_mib else 160), None)
    backend = GatedBackend(SmallGPU(gpu_mib) if gpu_mib else Device())
    backend.release_memory = lambda thoroughly: None  # full collections would take most of the time
    engine = Engine(catalog, backend, ServerSettings(cache_dir=tmp_path, stream_interval=0, **settings))

    async def ask(name, prompt, count, leaves=False):
        request = Request(await engine.describe(name), prompt, Sampling(temperature=0), 0, count, frozenset(), 0)
        tokens = []
        async with aclosing(engine.generate(request)) as deltas:
            async for delta in deltas:
                if delta.tokens and not tokens:
                    assert delta.logprobs[0].chosen == pytest.approx(
                        expected[name, prompt][delta.tokens[0]].item(), abs=1e-3
                    )
                tokens += delta.tokens
                if leaves:
                    return
        assert len(tokens) == count or delta.finish == "canceled"

    async def use():
        tasks = []
        for _ in range(ACTIONS):
            name, draw = rng.choice("abc"), rng.random()
            if draw < 0.7:
                tasks.append(asyncio.create_task(ask(name, rng.choice(PROMPTS), rng.randint(1, 6), rng.random() < 0.2)))
            elif draw < 0.85:
                move = rng.choice([engine.load, engine.sleep, engine.unload])
                tasks.append(asyncio.create_task(move(name if move == engine.load or rng.random() < 0.7 else None)))
            elif tasks:
                rng.choice(tasks[-5:]).cancel()
            await asyncio.sleep(rng.choice([0, 0, 0.001, 0.01]))
            pending = [task for task in tasks if not task.done()]
            if len(pending) > 5:
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            grants = engine.model_manager.grants()
            assert not gpu_mib or grants.total() - grants["asleep"] <= backend.total_bytes
            assert len(engine.model_manager.cores) <= settings.get("max_loaded_models", 3)
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if outcome and not isinstance(outcome, asyncio.CancelledError | Unloaded | SwapTimeout):
                raise outcome
        cores = engine.model_manager.cores.values()
        assert not engine.queue.waiters and not any(core.sequences for core in cores)
        await engine.unload()
        assert all(holds_nothing(core.scheduler) for core in cores)
        assert not engine.model_manager.managed_models and not engine.model_manager.grants().total()

    async with engine.running() as loop:
        using = asyncio.create_task(use())
        done, _ = await asyncio.wait([loop, using], timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
        using.cancel()
        assert done, "something hangs"
        done.pop().result()
        assert not loop.done()
    assert not [record for record in caplog.records if record.levelname == "ERROR" or record.exc_info]
    assert "cannot stay loaded" not in caplog.text
