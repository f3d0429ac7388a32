"""--cache-8bit through the real server."""

import random

import pytest

from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.registry.support import check_config
from batching.runtime.backend import TorchBackend
from batching.settings import Loading
from tests.support.batches import assert_nothing_stood_in
from tests.support.devices import HarshBackend
from tests.support.direct import load, logits_at, reference_logits, relative_error
from tests.support.families import VOCABULARY, family_model
from tests.support.files import TINY
from tests.support.server import serve

PROMPT = random.Random(0).choices(range(VOCABULARY), k=100)


def ask(server):
    answer = server.complete(PROMPT, max_tokens=1, logprobs=5)
    return list(answer.choices[0].logprobs.top_logprobs[0].values()), answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 with layer inputs and shared caches"])
def test_it_stays_near_transformers_takes_what_was_granted_and_shares_no_stored_page_with_a_wide_cache(case, tmp_path):
    folder = tmp_path / "model"
    reference = family_model(folder, case)
    expected = reference_logits(reference, PROMPT)[-1].log_softmax(0).topk(5).values.tolist()
    options = {"dtype": "float32", "cache_dir": tmp_path / "cache"}
    with serve(folder, backend=HarshBackend(), **options) as server:
        ask(server)
        wide_bytes = server.core.runner.slot_bytes[0]
    with serve(folder, backend=HarshBackend(), cache_8bit=True, **options) as server:
        found, cached = ask(server)
        assert not cached and found == pytest.approx(expected, abs=0.1) and found != pytest.approx(expected, abs=1e-4)
        (loaded_model,) = server.engine.model_manager.managed_models.values()
        assert server.core.runner.slot_bytes[0] == 16 * loaded_model.handle.costs.cached_token < wide_bytes / 3
        server.http.post("/unload")
        restored, cached = ask(server)
        assert cached >= 80 and restored == pytest.approx(found, abs=0.01)


def test_it_runs_through_kernels_and_graphs(tuned_device, short_warmup, caplog):
    prompt, ends = [9, 8, 7, 6, 5], [3, 4, 5]
    expected = logits_at(load(TINY), prompt, ends)
    runner = load(TINY, TorchBackend(tuned_device), cache_8bit=True)
    assert relative_error(logits_at(runner, prompt, ends), expected) < 0.02
    assert_nothing_stood_in(runner, caplog)


def test_a_model_that_transformers_runs_refuses_it():
    config = {**open_source(TINY).config, "model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    with pytest.raises(ModelError, match="--cache-8bit does not work"):
        check_config(config, Loading(cache_8bit=True))
