"""Several models on one device, through the server. The clock and the device move only when a test says so."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.devices import HarshBackend, PaddingGPU, SmallGPU
from tests.support.direct import load, logits_at
from tests.support.files import ANSWERS, COUNT, MODELS, TINY, register, variant
from tests.support.gated import GatedBackend
from tests.support.server import serve, wait_until
from tests.support.status import registry_of
from tests.support.swapping import Clock, letters, states, status

WEIGHTS_MIB, CONTEXT_MIB = 2.7, 2  # of the tiny model in float16
ON_A_GPU = {"cache_tokens": None, "dtype": "float16", "embeddings": "device"}


def test_200_alternating_requests_get_their_own_model_within_two_swaps(registry, backend):
    with serve("a", registry=registry, backend=backend, clock=Clock(), max_loaded_models=1) as server:
        backend.steps.allow(0)
        names = ["a", "b"] * 100
        with ThreadPoolExecutor(201) as pool:
            first = pool.submit(letters, server, "a")
            wait_until(lambda: backend.steps.held)
            body = {"prompt": "x", "max_tokens": 2, "temperature": 0}
            answers = [pool.submit(server.post, "completions", model=name, **body) for name in names]
            wait_until(lambda: sum(model.running + model.waiting for model in status(server).models) == 201)
            backend.steps.allow(None)
            assert [answer.result().json()["choices"][0]["text"] for answer in answers] == [2 * each for each in names]
        assert first.result() == "aa" and 1 <= status(server).swaps <= 2


def test_a_steady_stream_is_admitted_until_swap_wait_and_then_makes_way(registry, backend, threads):
    clock = Clock()
    settings = {"clock": clock, "max_loaded_models": 1, "max_batch_size": 2, "swap_wait": 5}
    with serve("a", registry=registry, backend=backend, **settings) as server:
        backend.steps.allow(0)
        answers = [threads.submit(letters, server, "a", 30)]
        wait_until(lambda: backend.steps.held)
        answers.append(threads.submit(letters, server, "b"))
        # Behind the held step wait its result, the next step with its result, and the measurement for b.
        wait_until(lambda: server.queued_device_jobs == 4)
        clock.now = 4
        answers += [threads.submit(letters, server, "a", 30) for _ in range(3)]
        wait_until(lambda: len(server.core.sequences) == 4)
        backend.steps.allow(3)
        wait_until(lambda: len(server.scheduler.running) == 2)
        clock.now = 5
        wait_until(lambda: len(server.engine.queue.waiters) == 3)  # the two that had not begun are taken back
        answers.append(threads.submit(letters, server, "a", 30))
        wait_until(lambda: len(server.engine.queue.waiters) == 4)
        backend.steps.allow(None)
        assert [answer.result()[0] for answer in answers] == list("abaaaa")
        assert [each.request.model.name for plan in backend.plans for each in plan.admissions] == list("aabaaa")
        assert backend.started == ["a", "b", "a"] and backend.loaded == ["a", "b"]


@pytest.mark.parametrize("cause", ["swap", "sleep", "keep_alive"])
def test_a_reply_that_outlasts_the_grace_is_paused_and_goes_on_unchanged(cause, tmp_path, backend, threads):
    registry, clock = registry_of(tmp_path, "a", "b"), Clock()
    long = {"model": "a", "max_tokens": 120, "temperature": 2, "seed": 1, "extra_body": {"ignore_eos": True}}
    with serve("a", registry=registry, backend=backend, clock=clock, max_loaded_models=1, swap_wait=0) as server:
        expected = server.complete("x", **long).choices[0].text
        backend.steps.allow(20)
        paused = threads.submit(server.complete, "x", **long)
        wait_until(lambda: backend.steps.held)
        route, body = {
            "swap": ("/v1/completions", {"model": "b", "prompt": "x", "max_tokens": 1}),
            "sleep": ("/sleep", {}),
            "keep_alive": ("/api/generate", {"keep_alive": 0}),
        }[cause]
        order = threads.submit(server.http.post, route, json=body)
        if cause == "swap":  # its measurement of the memory waits behind the steps in flight
            wait_until(lambda: server.queued_device_jobs == 4)
            backend.steps.allow(3)
        wait_until(lambda: server.is_draining)
        short = threads.submit(server.say, COUNT, model="a")
        wait_until(lambda: any(each.request.max_tokens is None for each in server.engine.queue.waiters))
        wait_until(lambda: server.core.grace_began == 0)
        clock.now = 20
        wait_until(lambda: any(each.interrupted for each in server.engine.queue.waiters))
        backend.steps.allow(None)
        assert order.result().status_code == 200 and short.result() == ANSWERS[COUNT]
        assert (paused.result().choices[0].text, paused.result().usage.completion_tokens) == (expected, 120)
        assert backend.loaded.count("a") == 1 and backend.started.count("a") == 2


def test_long_replies_of_two_models_take_turns_even_if_no_prompt_is_kept(tmp_path, threads):
    settings = {"max_loaded_models": 1, "swap_wait": 0, "swap_grace": 0.001, "prompt_cache_memory": 0}
    with serve(registry=registry_of(tmp_path, "a", "b"), max_input_len=16, **settings) as server:

        def reply(name):
            return server.complete("x" * 200, model=name, max_tokens=150, extra_body={"ignore_eos": True}).choices[0]

        expected = reply("a").text
        assert [each.text for each in threads.map(reply, "abab")] == [expected] * 4


def test_without_any_wait_both_models_still_get_on(registry, threads):
    with serve(registry=registry, max_loaded_models=1, max_batch_size=1, swap_wait=0) as server:
        assert list(threads.map(lambda name: letters(server, name), "ab" * 8)) == ["aa", "bb"] * 8


def test_a_wait_past_swap_timeout_is_a_503_and_the_swap_goes_on(registry, backend, threads):
    with serve("a", registry=registry, backend=backend, max_loaded_models=1, swap_timeout=0.05) as server:
        backend.steps.allow(0)
        running = threads.submit(letters, server, "a")
        wait_until(lambda: backend.steps.held)
        refused = server.post("completions", model="b", prompt="x", stream=True)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
        assert "--swap-timeout" in refused.json()["error"]["message"]
        backend.steps.allow(None)
        wait_until(lambda: states(server) == {"a": "asleep", "b": "loaded"})
        assert (running.result(), letters(server, "b")) == ("aa", "bb")


def test_a_load_command_outwaits_swap_timeout_and_is_not_counted_as_a_request(registry, backend, threads):
    with serve(registry=registry, backend=backend, swap_timeout=0.01) as server:
        backend.loads.allow(0)
        loading = threads.submit(server.http.post, "/load", json={"model": "a"})
        wait_until(lambda: backend.loads.held)
        assert server.post("completions", model="a", prompt="x").status_code == 503
        assert [model.waiting for model in status(server).models] == [0, 0]
        backend.loads.allow(None)
        assert loading.result().status_code == 200 and states(server)["a"] == "loaded"


def test_a_model_whose_eviction_fails_halfway_is_unloaded_and_serves_again(registry, backend):
    with serve("a", registry=registry, backend=backend, max_loaded_models=1) as server:
        server.core.runner.close = lambda: 1 / 0
        with pytest.raises(openai.InternalServerError, match=r"Cannot load b.*division by zero"):
            letters(server, "b")
        assert letters(server, "a") == "aa" and backend.loaded == ["a", "a"]


def test_a_model_serves_while_another_loads_beside_it(registry, backend, threads):
    with serve("a", registry=registry, backend=backend) as server:
        backend.loads.allow(0)
        other = threads.submit(letters, server, "b")
        wait_until(lambda: backend.loads.held)
        assert letters(server, "a") == "aa" and states(server) == {"a": "loaded", "b": "loading"}
        backend.loads.allow(None)
        assert other.result() == "bb" and states(server) == {"a": "loaded", "b": "loaded"}


def test_on_a_gpu_a_pool_shrinks_to_admit_a_model_and_grows_when_it_has_left(registry):
    backend = GatedBackend(SmallGPU(24))
    with serve("a", registry=registry, backend=backend, **ON_A_GPU) as server:
        whole = server.scheduler.capacity.pages
        server.complete([5] * 100, model="a", max_tokens=1)
        assert letters(server, "b") == "bb" and states(server) == {"a": "loaded", "b": "loaded"}
        pools = [core.scheduler.capacity for core in server.engine.model_manager.cores.values()]
        assert all(each.context_tokens == 2048 and whole / 4 < each.pages < whole / 2 for each in pools)
        assert server.complete([5] * 100, model="a", max_tokens=1).usage.prompt_tokens_details.cached_tokens == 96
        server.http.post("/unload", json={"model": "b"})
        wait_until(lambda: backend.started == list("aaba") and server.core)
        assert server.scheduler.capacity.pages == whole


def test_on_a_gpu_sleep_frees_the_weights_and_a_wake_reads_and_copies_back_nothing(tmp_path):
    for name, source in (("a", TINY), ("b", MODELS / "tiny-gptq")):
        register(tmp_path / "registry.json", name, Entry(model_dir=variant(tmp_path / name, source)))
    gpu = SmallGPU(WEIGHTS_MIB + CONTEXT_MIB + 1)
    backend = GatedBackend(gpu)
    with serve("a", registry=tmp_path / "registry.json", backend=backend, kernels="torch", **ON_A_GPU) as server:
        [first] = server.engine.model_manager.managed_models.values()
        pinned = []
        for name in "baba":
            assert server.say(COUNT, model=name, max_tokens=4) == "one, t"
            assert (first.handle.parts.decoder.norm.untyped_storage().nbytes() == 0) == (name == "b")
            pinned.append(gpu.pinned_bytes)
        assert backend.loaded == ["a", "b"] and pinned[1] == pinned[3] > pinned[0] > 0


def test_free_memory_is_measured_at_each_wake(registry, caplog):
    gpu = SmallGPU(8)
    with serve("a", registry=registry, backend=GatedBackend(gpu), **ON_A_GPU) as server:
        server.http.post("/sleep")
        gpu.taken_bytes = 7 << 20
        with pytest.raises(openai.InternalServerError, match="Not enough memory"):
            letters(server, "a")
        assert states(server)["a"] == "asleep"
        gpu.taken_bytes = 4 << 20
        assert letters(server, "a") == "aa" and server.openai.models.list().data[0].max_model_len < 1024
        assert "The context of a shrinks from 2048" in caplog.text


def test_a_model_that_cannot_fit_is_refused_and_the_loaded_one_keeps_serving(registry):
    register(registry, "long", Entry(model_dir=registry.parent / "b", settings=ModelSettings(max_seq_len=100000)))
    backend = GatedBackend(SmallGPU(8))
    with serve("a", registry=registry, backend=backend, **ON_A_GPU) as server:
        with pytest.raises(openai.InternalServerError, match=r"--max-seq-len is 100000, but .* only \d+ tokens"):
            letters(server, "long")
        assert letters(server, "a") == "aa" and backend.started == ["a"]


@pytest.mark.parametrize(("budget_mib", "loads"), [(0, "abab"), (3, "ab")])
def test_sleeping_models_keep_to_their_budget(budget_mib, loads, registry, backend, caplog):
    shutil.copytree(registry.parent / "b", registry.parent / "c")
    register(registry, "c", Entry(model_dir=registry.parent / "c"))
    with serve(registry=registry, backend=backend, max_loaded_models=1, sleep_memory=budget_mib / 1024) as server:
        assert [letters(server, name) for name in "ababc"] == ["aa", "bb", "aa", "bb", "bb"]
        assert backend.loaded == [*loads, "c"]
        assert states(server) == {"a": "unloaded", "b": "asleep" if budget_mib else "unloaded", "c": "loaded"}
    assert ("more than --sleep-memory" in caplog.text) == (budget_mib == 0)


def test_preload_idle_timeout_and_the_routes(registry, backend):
    clock = Clock()
    with serve("a", registry=registry, backend=backend, clock=clock, preload=["b"], idle_timeout=60) as server:
        assert states(server) == {"a": "loaded", "b": "asleep"}
        clock.now = 59
        assert server.http.post("/load", json={"model": "b"}).json() == {"status": "ok"}
        assert states(server) == {"a": "loaded", "b": "loaded"}
        clock.now = 60
        wait_until(lambda: states(server) == {"a": "asleep", "b": "loaded"})
        server.http.post("/sleep", json={"model": "b"})
        server.http.post("/unload", json={"model": "a"})
        assert states(server) == {"a": "unloaded", "b": "asleep"}
        assert letters(server, "b") == "bb" and backend.loaded == ["b", "a"]
        for route in ("/load", "/sleep", "/unload"):
            assert server.http.post(route, json={"model": "c"}).status_code == 404
            assert server.http.post(route, json={"name": "b"}).status_code == 400
        assert states(server)["b"] == "loaded"


def test_sleep_lets_running_replies_end(registry, backend, threads):
    with serve("a", registry=registry, backend=backend) as server:
        backend.steps.allow(2)
        running = threads.submit(letters, server, "a", 20)
        wait_until(lambda: backend.steps.held)
        sleeping = threads.submit(server.http.post, "/sleep")
        wait_until(lambda: server.is_draining)
        backend.steps.allow(None)
        assert (running.result(), sleeping.result().status_code, states(server)["a"]) == ("a" * 20, 200, "asleep")


def test_changed_files_replace_the_loaded_model(registry, backend):
    with serve("a", registry=registry, backend=backend) as server:
        shutil.copy(registry.parent / "b" / "model.safetensors", registry.parent / "a")
        assert letters(server, "a") == "bb" and len(server.engine.model_manager.managed_models) == 1


def test_changed_settings_replace_the_loaded_model_and_a_removed_one_can_be_unloaded(registry, backend):
    with serve(registry=registry, backend=backend) as server:
        letters(server, "a")
        register(registry, "a", Entry(model_dir=registry.parent / "a", settings=ModelSettings(max_seq_len=64)))
        assert letters(server, "a") == "aa" and len(server.engine.model_manager.managed_models) == 1
        registry.unlink()
        assert server.http.post("/unload", json={"model": "a"}).status_code == 200 and not server.core


def test_a_request_that_waited_for_files_that_have_changed_is_told_so(registry, backend, threads):
    with serve("a", registry=registry, backend=backend, clock=Clock(), max_loaded_models=1) as server:
        backend.steps.allow(0)
        running = threads.submit(letters, server, "a")
        wait_until(lambda: backend.steps.held)
        waiting = threads.submit(server.post, "completions", model="b", prompt="x")
        wait_until(lambda: server.engine.queue.waiters)
        shutil.copy(registry.parent / "a" / "model.safetensors", registry.parent / "b")
        backend.steps.allow(None)
        assert running.result() == "aa" and waiting.result().status_code == 429
        assert letters(server, "b") == "aa"


def test_closing_one_model_drops_the_graphs_of_all():
    gpu = PaddingGPU()
    staying, leaving = (load(TINY, HarshBackend(gpu)).inner for _ in range(2))
    leaving.close()
    logits_at(staying, [1, 2, 3], [1, 2, 3])
    assert (staying.graphs.replays, len(gpu.graphs[staying.graphs])) == (4, 3)  # the largest, and a step's two


def test_a_step_that_never_ends_is_reported_as_stuck(backend, threads):
    clock = Clock()
    with serve(TINY, backend=backend, clock=clock) as server:
        clock.now = 5000
        backend.steps.allow(0)
        answer = threads.submit(server.say, COUNT)
        wait_until(lambda: backend.steps.held)
        assert not status(server).stuck
        clock.now += 601
        assert status(server).stuck
        backend.steps.allow(None)
        assert answer.result() == ANSWERS[COUNT] and not status(server).stuck


def test_a_failed_load_tells_each_request_only_of_its_own_model(tmp_path, backend, threads):
    folder, names = variant(tmp_path / "m"), ("ann-secret", "bob-model")
    for name in names:
        register(tmp_path / "registry.json", name, Entry(model_dir=folder))
    with serve(registry=tmp_path / "registry.json", backend=backend) as server:
        backend.loads.allow(0)
        answers = []
        for name in names:
            answers.append(threads.submit(server.post, "completions", model=name, prompt="x"))
            wait_until(lambda: backend.loads.held and len(server.engine.queue.waiters) == len(answers))
        (folder / "model.safetensors").unlink()
        backend.loads.allow(None)
        told = [[name for name in names if name in each.result().text] for each in answers]
        assert told == [["ann-secret"], ["bob-model"]]
