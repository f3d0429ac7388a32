"""Leaving, loading, swapping and unloading, through the server, with a device that moves only when told."""

import gc
import json
import math
import socket
from contextlib import contextmanager

import openai
import psutil
import pytest
import torch

from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.direct import holds_nothing
from tests.support.files import ANSWERS, COUNT, MODELS, TINY, edit_weights, register, variant
from tests.support.gated import Gate
from tests.support.server import serve, user, wait_until

ENDLESS = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}, "logit_bias": {70: 100}}


@contextmanager
def raw_request(server, **body):
    content = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
            % (len(content), content)
        )
        yield


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("prompt", 2), ("reply", 20)])
def test_a_client_that_leaves_stops_its_work_and_frees_its_pages(phase, steps, stream, backend):
    with serve(TINY, backend=backend, max_input_len=32, max_batch_size=2) as server:
        backend.steps.allow(steps)
        with raw_request(server, prompt=[5] * 300, max_tokens=1000, ignore_eos=True, stream=stream, n=2):
            wait_until(lambda: backend.steps.held)
            assert any(work.samples for plan in backend.plans for work in plan.work) == (phase == "reply")
        wait_until(lambda: not server.core.sequences)
        backend.steps.allow(None)
        wait_until(lambda: server.scheduler.idle)
        assert backend.steps.passed <= steps + 2  # those that were in flight
        assert holds_nothing(server.scheduler)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_waiting_never_runs(stream, backend):
    with serve(TINY, backend=backend, max_batch_size=1) as server:
        backend.steps.allow(3)
        first = server.complete("x", stream=True, **ENDLESS | {"max_tokens": 20})
        wait_until(lambda: backend.steps.held)
        with raw_request(server, prompt=[5], stream=stream):
            wait_until(lambda: server.engine.queue.waiters or server.scheduler.waiting)
        wait_until(lambda: not server.engine.queue.waiters and not server.scheduler.waiting)
        backend.steps.allow(None)
        list(first)
        assert sum(len(plan.admissions) for plan in backend.plans) == 1


def test_a_short_request_sent_during_a_long_stream_ends_before_it(backend, threads):
    with serve(TINY, backend=backend) as server:
        backend.steps.allow(5)
        with server.complete("x", stream=True, **ENDLESS):
            wait_until(lambda: backend.steps.held)
            short = threads.submit(server.say, COUNT)
            wait_until(lambda: server.engine.queue.waiters or len(server.core.sequences) == 2)
            backend.steps.allow(100)
            assert short.result() == ANSWERS[COUNT]
            assert len(server.scheduler.running) == 1
            backend.steps.allow(None)


def test_health_is_503_until_the_model_is_ready_and_requests_wait_for_it(backend, threads):
    backend.loads.allow(0)
    with serve(TINY, backend=backend, wait=False) as server:
        early = threads.submit(server.say, COUNT)
        assert server.http.get("/health").status_code == 503
        backend.loads.allow(None)
        assert early.result() == ANSWERS[COUNT]
        assert server.http.get("/health").json()["status"] == "ready"


def test_without_a_model_health_is_200_and_requests_must_name_one():
    with serve() as server:
        assert server.http.get("/health").status_code == 200
        assert server.openai.models.list().data == []
        assert server.post("completions", prompt="x").json()["error"]["param"] == "model"


def test_requests_for_two_models_are_each_answered_by_their_own(registry, backend, threads):
    with serve(registry=registry, backend=backend) as server:
        backend.loads.allow(0)
        names = ["a", "b:latest"] * 6
        answers = [threads.submit(server.complete, "x", model=name, max_tokens=3) for name in names]
        wait_until(lambda: len(server.engine.queue.waiters) == len(names))
        backend.loads.allow(None)
        assert [answer.result().choices[0].text for answer in answers] == [name[0] * 3 for name in names]
        assert sorted(backend.loaded) == ["a", "b"]
        listed = [(model.id, model.created, model.max_model_len) for model in server.openai.models.list()]
        assert sorted(listed) == [("a", 100, 2048), ("b", 101, 2048)]


def test_entries_that_differ_only_in_request_defaults_share_a_load(registry, backend):
    with serve("a", registry=registry, backend=backend) as server:
        register(registry, "a:terse", Entry(model_dir=registry.parent / "a", settings=ModelSettings(stop="aa")))
        assert server.complete("x", model="a:terse").choices[0].text == ""
        assert backend.loaded == ["a"]


def test_a_model_that_cannot_load_fails_its_own_requests_only(registry, backend, tmp_path):
    register(registry, "odd", Entry(model_dir=variant(tmp_path / "odd", config={"model_type": "odd"})))
    register(registry, "short", Entry(model_dir=variant(tmp_path / "short", config={"num_hidden_layers": 3})))
    with serve("a", registry=registry, backend=backend) as server:
        for name, cause, loads in [("odd", "architecture", 1), ("short", "has no tensor", 1)]:
            with pytest.raises(openai.InternalServerError, match=f"Cannot load {name}.*{cause}"):
                server.complete("x", model=name, stream=True)
            assert server.complete("x", max_tokens=1).choices[0].text == "a"
            assert len(backend.loaded) == loads


def test_a_context_that_shrinks_during_the_load_is_enforced_and_listed(registry, caplog):
    with serve(registry=registry, cache_tokens=64) as server:
        with pytest.raises(openai.BadRequestError, match="context length is 64 tokens"):
            server.complete([5] * 64, model="b")
        assert server.openai.models.list().data[0].max_model_len == 64
    assert "The context of b shrinks from 2048" in caplog.text


def test_unload_cancels_running_replies_and_turns_away_waiting_ones(backend, threads):
    with serve(TINY, backend=backend, max_batch_size=1) as server:
        backend.steps.allow(5)
        running = threads.submit(server.chat, COUNT)
        wait_until(
            lambda: (
                backend.steps.held
                and any(len(each.tokens) == len(each.request.prompt) + 5 for each in server.scheduler.running)
            )
        )
        waiting = threads.submit(server.post, "chat/completions", messages=user(COUNT), stream=True)
        wait_until(lambda: server.engine.queue.waiters or server.scheduler.waiting)
        unloading = threads.submit(server.http.post, "/unload")
        assert waiting.result().status_code == 429
        choice = running.result().choices[0]
        assert choice.finish_reason == "canceled"
        assert choice.message.content and ANSWERS[COUNT].startswith(choice.message.content)
        backend.steps.allow(None)
        assert unloading.result().json() == {"status": "ok"} and server.core is None
        assert server.say(COUNT) == ANSWERS[COUNT]


@pytest.mark.parametrize("first", [None, "a"])
def test_unload_cancels_a_load(first, registry, backend, threads):
    backend.loads.allow(0)
    with serve(first, registry=registry, backend=backend, wait=False) as server:
        waiting = threads.submit(server.post, "completions", model="a", prompt="x")
        wait_until(lambda: backend.loads.held and len(server.engine.queue.waiters) == 1 + bool(first))
        unloading = threads.submit(server.http.post, "/unload")
        assert waiting.result().status_code == 429
        backend.loads.allow(None)
        assert unloading.result().status_code == server.http.get("/health").status_code == 200
        assert backend.loaded == []
        assert server.complete("x", model="a", max_tokens=1).choices[0].text == "a"


def test_unload_keeps_the_text_of_a_request_whose_other_choice_waits(backend, threads):
    with serve(TINY, backend=backend, max_batch_size=1) as server:
        backend.steps.allow(3)
        stream = server.chat(COUNT, n=2, stream=True)
        threads.submit(server.http.post, "/unload")
        finishes = {chunk.choices[0].index: chunk.choices[0].finish_reason for chunk in stream}
        assert finishes == {0: "canceled", 1: "canceled"}
        backend.steps.allow(None)


def test_a_download_holds_up_neither_other_models_nor_unload(registry, monkeypatch, threads):
    download = Gate()
    download.allow(0)
    monkeypatch.setattr("batching.registry.hub.download", lambda name, check: download.enter() or TINY)
    with serve("owner/tiny", registry=registry, wait=False) as server:
        assert server.complete("x", model="a", max_tokens=1).choices[0].text == "a"
        assert server.http.get("/health").status_code == 503
        waiting = threads.submit(server.post, "completions", prompt="x")
        wait_until(lambda: server.http.post("/unload").status_code == 200 and waiting.done())
        assert waiting.result().status_code == 429
        download.allow(None)
        assert server.say(COUNT) == ANSWERS[COUNT]


def test_a_request_that_gets_nothing_times_out(backend):
    with serve(TINY, backend=backend, timeout=0.2) as server:
        backend.steps.allow(0)
        for stream in (False, True):
            assert server.post("completions", prompt="x", stream=stream).status_code == 408
        backend.steps.allow(None)


def test_a_silent_stream_is_kept_alive_and_a_later_error_is_an_event(backend, monkeypatch, threads):
    monkeypatch.setattr("batching.api.streaming.KEEP_ALIVE_S", 0.01)
    with serve(TINY, backend=backend) as server:
        backend.steps.allow(0)
        stream = server.complete("x", stream=True)  # returns with the headers
        wait_until(lambda: backend.steps.held)
        threads.submit(server.http.post, "/unload")
        with pytest.raises(openai.APIError, match="unloaded"):
            list(stream)
        backend.steps.allow(None)


def test_a_failed_step_fails_its_requests_and_the_next_one_loads_afresh(backend):
    with serve(TINY, backend=backend) as server:
        server.core.runner.sample = lambda plan: 1 / 0
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            server.say(COUNT)
        assert server.say(COUNT) == ANSWERS[COUNT]


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path, threads):
    folder = edit_weights(
        variant(tmp_path / "m"), lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(math.nan)
    )
    with serve(folder) as server:
        healthy = threads.submit(server.say, COUNT)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.complete([0, 5], logprobs=1)
        assert healthy.result() == server.say(COUNT) == ANSWERS[COUNT]


def test_twenty_loads_and_unloads_give_all_memory_back():
    def live_tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    with serve(MODELS / "tiny-gptq", cache_tokens=1 << 16) as server:
        usage = []
        for turn in range(21):
            server.say(COUNT, max_tokens=2)
            server.core.runner.caches.zero()  # makes its 128 MiB resident
            server.http.post("/unload")
            if turn in (0, 20):
                usage.append((live_tensors(), psutil.Process().memory_info().rss))
    assert usage[1][0] == usage[0][0]
    assert usage[1][1] - usage[0][1] < 32 << 20
