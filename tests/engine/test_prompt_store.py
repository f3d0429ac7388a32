"""A conversation resumes after a swap and after a restart, from host memory or from disk."""

import os
import random
import signal
import stat

import pytest

from batching.engine.disk_cache import DiskCache
from batching.registry.store import Entry
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing, reference_logits
from tests.support.families import VOCABULARY, family_model
from tests.support.files import TINY, register
from tests.support.server import serve, server_process, wait_until

HISTORY = random.Random(0).choices(range(3, VOCABULARY), k=2000)
FOLLOW_UP = [*HISTORY, *range(10, 40)]
CASES = ["mistral", "qwen3_5", "gemma4 with layer inputs and shared caches"]


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    """Its registry, and transformers' best logprobs after the follow-up."""
    folder = tmp_path_factory.mktemp("stored")
    reference = family_model(folder / "chat", request.param, max_position_embeddings=2100)
    register(folder / "registry.json", "chat", Entry(model_dir=folder / "chat"))
    register(folder / "registry.json", "other", Entry(model_dir=TINY))
    return folder / "registry.json", reference_logits(reference, FOLLOW_UP)[-1].log_softmax(0).topk(1).values.item()


def serving(model, **settings):
    return serve("chat", registry=model[0], backend=HarshBackend(), dtype="float32", max_loaded_models=1, **settings)


def recomputed(server, model):
    """The tokens of the follow-up that the device computes, once its result is shown to be right."""
    server.http.post("/load", json={"model": "chat"})
    plans = server.resident.runner.plans
    plans.clear()
    answer = server.complete(FOLLOW_UP, model="chat", max_tokens=1, logprobs=1)
    assert answer.choices[0].logprobs.token_logprobs[0] == pytest.approx(model[1], abs=2e-4)
    computed = sum(work.tokens for plan in plans for work in plan.work)
    assert answer.usage.prompt_tokens_details.cached_tokens == len(FOLLOW_UP) - computed
    wait_until(lambda: holds_nothing(server.scheduler))
    return computed


def test_after_a_swap_and_after_a_restart(model, tmp_path):
    with serving(model, cache_dir=tmp_path) as server:
        server.complete(HISTORY, max_tokens=4)
        server.complete("x", model="other", max_tokens=1)
        assert recomputed(server, model) <= 0.05 * len(HISTORY)
    with serving(model, cache_dir=tmp_path, cache_tokens=2112, prompt_cache_memory=0) as server:
        assert recomputed(server, model) <= 0.05 * len(HISTORY)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize("model", CASES[1:2], indirect=True)
@pytest.mark.parametrize("harm", ["flipped", "truncated", "exchanged", "another version", "another dtype"])
def test_damaged_and_foreign_files_are_ignored(harm, model, tmp_path, caplog):
    settings = {"dtype": "float16"} if harm == "another dtype" else {}
    with serve("chat", registry=model[0], cache_dir=tmp_path, **settings) as server:
        server.complete(HISTORY[:200], max_tokens=1)
    paths = sorted(tmp_path.rglob("*.kv"))
    contents = [path.read_bytes() for path in paths]
    for index, (path, own) in enumerate(zip(paths, contents, strict=True)):
        changed = {"flipped": own[:-9] + bytes([own[-9] ^ 1]) + own[-8:], "truncated": own[:-4]}
        changed |= {"exchanged": contents[index - 1], "another version": own[:8] + b"\2" + own[9:]}
        path.write_bytes(changed.get(harm, own))
    (stranger := paths[0].with_name("notes.kv")).write_text("not ours")
    with serving(model, cache_dir=tmp_path) as server:
        assert recomputed(server, model) == len(FOLLOW_UP)
    assert caplog.text.count("damaged or foreign") == (harm != "another dtype") and stranger.exists()


def test_what_the_pool_has_lost_comes_back_beside_running_requests(threads):
    prompts = [[first] * 150 for first in range(5, 11)]
    with serve(TINY, backend=HarshBackend(), dtype="float32", cache_tokens=400) as server:
        alone = []
        for prompt in prompts:
            alone.append(server.complete(prompt, max_tokens=30, extra_body={"ignore_eos": True}).choices[0].text)
            wait_until(lambda: not server.scheduler.cache.kinds[0].pool.released)
        again = list(
            threads.map(lambda each: server.complete(each, max_tokens=30, extra_body={"ignore_eos": True}), prompts[:4])
        )
    assert [answer.choices[0].text for answer in again] == alone[:4]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in again] == [144] * 4


def test_under_its_budgets_the_store_keeps_the_start_of_the_latest_conversation(tmp_path):
    page_gib = 16 * 2048 / 2**30
    with serve(TINY, prompt_cache_memory=4 * page_gib, cache_dir=tmp_path, cache_dir_size=6.5 * page_gib) as server:
        for first in (5, 6):
            server.complete([first] * 200, max_tokens=1)
        server.http.post("/unload")
        assert server.engine._shared.store.held_bytes == 4 * 16 * 2048
        assert server.complete([6] * 200, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 6 * 16
    assert len(list(tmp_path.rglob("*.kv"))) == 6


async def test_a_full_disk_is_a_warning_and_leaves_no_part_of_a_file(tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    disk = DiskCache(tmp_path, 1000)
    monkeypatch.setattr(os, "replace", full)
    await disk.put(key := bytes(33), b"page")
    assert await disk.get(key) is None and key not in disk
    disk.close()
    assert "No space left" in caplog.text and not list(tmp_path.rglob("*.*"))


def test_a_terminated_server_leaves_its_prompt_cache(tmp_path):
    arguments = "--model", TINY, "--cache-dir", tmp_path, "--registry", tmp_path / "none.json"
    with server_process(*arguments) as server:
        server.complete([5] * 200, max_tokens=1)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait()
    with serve(TINY, cache_dir=tmp_path) as server:
        assert server.complete([5] * 200, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 192
