"""Chunking, caching, batching and preemption leave a prompt's logprobs as transformers gives them."""

import asyncio
from dataclasses import replace

import pytest

from batching.engine.engine import Engine
from batching.registry.catalog import Catalog
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.scheduling.scheduler import Scheduler
from batching.settings import ModelSettings, Sampling, ServerSettings
from batching.types.request import Request
from tests.support import hf_models
from tests.support.batches import mixed_prompts
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing, reference_logits, reference_model
from tests.support.families import family_model


async def check_scores(folder, backend, reference, prompts, **settings):
    """Each prompt goes twice, the second time after the first has been cached, and between replies that grow."""
    catalog = Catalog(folder / "none.json", ModelSettings(dtype="float32", **settings), str(folder))
    engine = Engine(catalog, backend, ServerSettings())

    async def scores(request):
        return [each async for delta in engine.generate(request) for each in delta.prompt_logprobs]

    async with engine.running():
        model = await engine.describe(None)
        plain = [Request(model, tuple(prompt), Sampling(temperature=0), 0, 6, frozenset()) for prompt in prompts]
        scored = [replace(each, prompt_logprobs=place % 4) for place, each in enumerate(plain)]
        requests = [each for pair in zip(plain, scored, strict=True) for each in pair]
        found = [*await asyncio.gather(*map(scores, requests)), *[await scores(each) for each in scored[-2:]]]
        scheduler = engine.model_manager.cores[model.weights].scheduler
    for request, own in zip(requests + scored[-2:], found, strict=True):
        if request.prompt_logprobs is None:
            assert not own
            continue
        rows = reference_logits(reference, request.prompt)[:-1].log_softmax(1)
        for token, row, each in zip(request.prompt[1:], rows, own, strict=True):
            assert each.chosen == pytest.approx(float(row[token]), abs=1e-3)
            assert (row > row[token] + 1e-3).sum() < each.rank <= (row > row[token] - 1e-3).sum()
            best = row.topk(request.prompt_logprobs).values.tolist()
            assert [logprob for _, logprob in each.top] == pytest.approx(best, abs=1e-3)
            assert [float(row[other]) for other, _ in each.top] == pytest.approx(best, abs=1e-3)
    assert holds_nothing(scheduler)


@pytest.mark.parametrize("case", ["mistral", "qwen3_5", "gemma3"])
async def test_the_native_decoder_with_prompts_preempted_halfway(case, tmp_path, monkeypatch):
    plan, preempted = Scheduler.schedule, []

    def preempting(self):
        for each in list(self.running):
            if each.lacks_prompt_logprobs and each.computed_tokens > 40 and each not in preempted:
                preempted.append(each)
                self.preempt(each)
        return plan(self)

    monkeypatch.setattr(Scheduler, "schedule", preempting)
    reference, prompts = family_model(tmp_path, case), mixed_prompts(5, 384, 200)
    await check_scores(tmp_path, HarshBackend(), reference, prompts, cache_tokens=512, max_input_len=70)
    assert len(preempted) >= 2


@pytest.mark.parametrize("model_type", hf_models.CASES)
async def test_the_transformers_fallback(model_type, tmp_path):
    folder, prompts = hf_models.written(tmp_path, model_type), mixed_prompts(4, 384, 40)
    await check_scores(folder, TorchBackend(Device()), reference_model(folder), prompts, max_input_len=12)
