"""Drafts through the real server: they save steps, and change no reply."""

import pytest

from batching.runtime.backend import TorchBackend
from tests.support.batches import assert_nothing_stood_in
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing
from tests.support.families import family_model
from tests.support.files import TINY
from tests.support.server import serve, wait_until
from tests.support.speculation import PROMPT, completion, fates, texts

pytestmark = pytest.mark.usefixtures("eager_drafts")


@pytest.fixture(scope="module")
def server():
    with serve(TINY, backend=HarshBackend(), dtype="float32", speculation="ngram") as server:
        yield server


@pytest.fixture(scope="module")
def plain_server():
    with serve(TINY, dtype="float32", speculation="off") as server:
        yield server


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 with layer inputs and shared caches"])
def test_seeded_replies_are_the_same_with_drafts_also_after_a_preemption_and_from_the_cache(case, tmp_path):
    family_model(tmp_path, case)
    settings, found = {"dtype": "float32", "cache_tokens": 192}, {}
    for speculation in ("off", "ngram"):
        with serve(tmp_path, backend=HarshBackend(), speculation=speculation, **settings) as server:
            found[speculation] = texts(server, n=3), texts(server, temperature=0)
            reply = server.core.runner.sampled[-60:]
            found[speculation] += (texts(server, PROMPT + reply, max_tokens=20),)
            assert server.scheduler.preemptions
            assert all(count > 20 if speculation == "ngram" else not count for count in fates(server).values())
            server.http.post("/unload")
    assert found["ngram"] == found["off"] and len(set(found["off"][0])) == 3


def test_a_reply_that_repeats_takes_few_steps_and_keeps_its_limit_and_its_stop(server):
    plans, same = server.core.runner.plans, {"logit_bias": {40: 100}, "temperature": 0}
    plans.clear()
    (text,) = texts(server, [40] * 9, **same)
    assert text == text[0] * 60 and len(plans) < 15
    assert texts(server, [40] * 9, stop=text[:13], **same) == [""]
    assert len(texts(server, [40] * 9, max_tokens=11, **same)[0]) == 11
    wait_until(lambda: holds_nothing(server.scheduler))


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.3},
        {"typical_p": 0.6, "frequency_penalty": 0.3},
        {"dry_multiplier": 0.8, "xtc_probability": 0.3},
        {"guided_regex": "(FG|GGF|FFF)+", "logprobs": 2},
        {"bad_words": ["FFF"], "logprobs": 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_drafts_change_no_token_and_no_logprob_where_tokens_depend_on_each_other(fields, server, plain_server):
    before = fates(server)
    found, expected = (completion(each, max_tokens=30, **fields) for each in (server, plain_server))
    assert found["choices"][0]["text"] == expected["choices"][0]["text"]
    if "logprobs" in fields:
        logprobs = [each["choices"][0]["logprobs"]["token_logprobs"] for each in (found, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    details = found["usage"]["completion_tokens_details"]
    for fate, count in fates(server).items():
        assert 0 < details[f"{fate}_prediction_tokens"] == count - before[fate]
    assert not any(expected["usage"]["completion_tokens_details"].values())


@pytest.mark.slow
def test_drafts_run_through_kernels_and_graphs(tuned_device, short_warmup, tmp_path, caplog):
    family_model(tmp_path, "qwen3_5")
    prompt = [40, 41, 40, 41, 41, 41, 40, 40, 40, 41]
    backend, options = TorchBackend(tuned_device), {"dtype": "float16", "max_input_len": 4, "speculation": "ngram"}
    with serve(tmp_path, speculation="off") as server:
        expected = texts(server, prompt, max_tokens=9)
    with serve(tmp_path, backend=backend, **options) as server:
        assert texts(server, prompt, max_tokens=9) == expected
        assert all(fates(server).values())
        assert_nothing_stood_in(server.core.runner, caplog)
