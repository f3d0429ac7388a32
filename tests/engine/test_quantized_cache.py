"""--cache-8bit and --cache-4bit through the real server."""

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
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.server import serve

PROMPT = random.Random(0).choices(range(VOCABULARY), k=100)
SHARING = "gemma4 with layer inputs and shared caches"
ONLY_TRANSFORMERS = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}


def ask(server):
    answer = server.complete(PROMPT, max_tokens=1, logprobs=5)
    return list(answer.choices[0].logprobs.top_logprobs[0].values()), answer.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(
    ("case", "flag", "tolerance"),
    [("qwen3_5", "cache_8bit", 0.1), (SHARING, "cache_8bit", 0.1), (SHARING, "cache_4bit", 1.0)],
)
def test_it_stays_near_transformers_takes_what_was_granted_and_shares_no_stored_page_with_a_wide_cache(
    case, flag, tolerance, tmp_path
):
    folder = tmp_path / "model"
    reference = family_model(folder, case)
    expected = reference_logits(reference, PROMPT)[-1].log_softmax(0).topk(5).values.tolist()
    options = {"dtype": "float32", "cache_dir": tmp_path / "cache"}
    with serve(folder, backend=HarshBackend(), **options) as server:
        ask(server)
        wide_bytes = server.core.runner.slot_bytes[0]
    with serve(folder, backend=HarshBackend(), **{flag: True}, **options) as server:
        found, cached = ask(server)
        assert (
            not cached
            and found == pytest.approx(expected, abs=tolerance)
            and found != pytest.approx(expected, abs=1e-4)
        )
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


def test_a_trained_model_answers_from_a_4_bit_cache_on_the_c_kernels(caplog):
    with serve(TINY, cache_4bit=True, load_in_8bit=True) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]
        assert all(cache.is_packed for cache in server.core.runner.caches.pages.values())
    assert "SLOW PATH" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        (ONLY_TRANSFORMERS, ["cache_8bit"], "--cache-8bit does not work"),
        (ONLY_TRANSFORMERS, ["cache_4bit"], "--cache-4bit does not work"),
        ({}, ["cache_4bit", "cache_8bit"], "both set"),
        ({"head_dim": 40}, ["cache_4bit"], "a multiple of 16, not 40"),
    ],
)
def test_what_cannot_have_it_is_refused(changes, flags, message):
    with pytest.raises(ModelError, match=message):
        check_config(open_source(TINY).config | changes, Loading(**dict.fromkeys(flags, True)))
