"""A conversation resumes after a swap and after a restart, from host memory or from disk."""

import errno
import os
import random
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import pytest

from batching.atomic import TEMPORARY_SUFFIX
from batching.registry.fingerprint import fingerprint, fingerprint_of_version
from batching.registry.store import Entry
from batching.scheduling.kv_cache.disk_cache import DiskCache
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing, reference_logits
from tests.support.families import VOCABULARY, family_model
from tests.support.files import ANSWERS, COUNT, TINY, register, variant
from tests.support.gated import GatedBackend
from tests.support.registry import negate, overwrite_in_place, small_adapter
from tests.support.server import serve, server_process, wait_until

HISTORY = random.Random(0).choices(range(3, VOCABULARY), k=2000)
FOLLOW_UP = [*HISTORY, *range(10, 40)]
MATRIX = "model.layers.0.self_attn.v_proj.weight"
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
    plans = server.core.runner.plans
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
            wait_until(lambda: not server.scheduler.cache.kinds[0].pool.pending_offload)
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
        assert server.engine.prompt_store.held_bytes == 4 * 16 * 2048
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


def cached_tokens(server):
    return server.complete([5] * 200, max_tokens=1).usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("case", ["an edit that samples miss", "a file system without ctime"])
def test_weights_overwritten_with_their_dates_put_back_get_none_of_the_old_pages(case, tmp_path, monkeypatch):
    folder, cache = variant(tmp_path / "m"), tmp_path / "cache"
    if case == "a file system without ctime":
        monkeypatch.setattr(
            "batching.checkpoint.safetensors.source.files_stamp",
            lambda paths: sum(path.stat().st_mtime_ns for path in paths) % 2**62,
        )
    with serve(folder, cache_dir=cache) as server:
        assert cached_tokens(server) == 0
    before, is_small = fingerprint(folder), case == "an edit that samples miss"
    overwrite_in_place(folder / "model.safetensors", negate(MATRIX, slice(3000, 3010) if is_small else slice(None)))
    fingerprint_of_version.cache_clear()  # as a restart does
    assert (fingerprint(folder) == before) == is_small
    for expected in (0, 192):
        with serve(folder, cache_dir=cache) as server:
            assert cached_tokens(server) == expected


def test_an_adapter_overwritten_with_its_dates_put_back_gets_none_of_the_old_pages(tmp_path):
    def change(contents):
        contents[-2] ^= 1

    with serve(TINY, lora=str(small_adapter(tmp_path / "a"))) as server:
        assert [cached_tokens(server), cached_tokens(server)] == [0, 192]
        overwrite_in_place(tmp_path / "a" / "adapter_model.safetensors", change)
        assert cached_tokens(server) == 0


def test_loaded_weights_do_not_follow_their_file(tmp_path):
    folder, backend = variant(tmp_path / "m"), GatedBackend()
    with serve(folder, backend=backend) as server, ThreadPoolExecutor(1) as thread:
        backend.steps.allow(0)
        answer = thread.submit(server.say, COUNT)
        wait_until(lambda: backend.steps.held)
        for name in (MATRIX, "model.norm.weight", "model.embed_tokens.weight", "model.layers.1.mlp.down_proj.weight"):
            overwrite_in_place(folder / "model.safetensors", negate(name))
        backend.steps.allow(None)
        assert answer.result() == ANSWERS[COUNT]


def test_a_disk_that_is_full_or_cleared_harms_no_request(tmp_path, monkeypatch):
    def full(path, *arguments, mkdir=Path.mkdir, **options):
        if path.is_relative_to(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        mkdir(path, *arguments, **options)

    def after_a_reload(server):
        server.complete([5] * 200, max_tokens=1)
        server.http.post("/unload")
        assert server.say(COUNT) == ANSWERS[COUNT]
        return cached_tokens(server)

    monkeypatch.setattr(Path, "mkdir", full)
    with serve(TINY, cache_dir=tmp_path, prompt_cache_memory=0) as server:
        assert after_a_reload(server) == 0
        monkeypatch.undo()
        shutil.rmtree(tmp_path)
        after_a_reload(server)
    assert list(tmp_path.rglob("*.kv"))


@pytest.mark.parametrize("temporary_suffix", [TEMPORARY_SUFFIX, ".kv-draft"])
async def test_two_servers_share_a_folder_and_its_limit(tmp_path, temporary_suffix):
    (tmp_path / "prompts").mkdir()
    for name in ("abandoned", "being-written"):
        (tmp_path / "prompts" / f"{name}{temporary_suffix}").touch()
    os.utime(tmp_path / "prompts" / f"abandoned{temporary_suffix}", (0, 0))
    (tmp_path / "prompts" / f"{'f' * 66}.kv").symlink_to("deleted while the folder is listed")
    disks = [DiskCache(tmp_path, 40_000) for _ in range(2)]
    assert [path.stem for path in tmp_path.rglob(f"*{temporary_suffix}")] == ["being-written"]
    pages = {bytes([number]) * 33: bytes([number]) * 950 for number in range(120)}
    for disk, (key, page) in zip(cycle(disks), pages.items()):
        await disk.put(key, page)
        assert await disk.get(key) == page
    found = [{key: await disk.get(key) for key in pages} for disk in disks]
    for disk in disks:
        disk.close()
    assert all(page in (None, pages[key]) for each in found for key, page in each.items())
    assert 30_000 < sum(path.stat().st_size for path in tmp_path.rglob("*.kv") if path.exists()) < 50_000
