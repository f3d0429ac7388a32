"""A job beside requests, other models, little memory, and the end of its server."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest
import torch

from batching.finetune.training.quantized_linear import FrozenLayers
from batching.registry.store import Entry
from tests.support.devices import SmallGPU
from tests.support.files import ANSWERS, COUNT, MODELS, TINY, register
from tests.support.finetune import begin, chat, current, ended, events, lines, losses, wait_for_event, wait_until
from tests.support.gated import GatedBackend
from tests.support.server import serve, server_process

DATA = lines(*(chat(f"What follows {n}?", f"{n + 1} does.") for n in range(30)))
SCHEDULE = {"batch_size": 2, "learning_rate": 1e-3}  # 45 steps


def test_requests_are_served_inside_both_passes_and_a_cancel_frees_the_memory(monkeypatch):
    monkeypatch.setattr("batching.finetune.training.quantized_linear.MAX_TIME_SLICE_S", 0)
    backend, passes, trained, recomputed = GatedBackend(), set(), [], []

    def yield_to_serving(self, yield_to_serving=FrozenLayers.yield_to_serving):
        before = len(backend.plans)
        yield_to_serving(self)
        if len(backend.plans) > before:
            passes.add("forward" if torch._C._current_graph_task_id() < 0 else "backward")
        trained.extend(weakref.ref(each[0]) for each in self.dequantized.values())

    def linear(self, *given, linear=FrozenLayers.linear):
        recomputed.append(torch._C._current_graph_task_id() >= 0)
        return linear(self, *given)

    monkeypatch.setattr(FrozenLayers, "yield_to_serving", yield_to_serving)
    monkeypatch.setattr(FrozenLayers, "linear", linear)
    with serve(TINY, backend=backend) as server:
        job = begin(server, n_epochs=10_000)
        queued = begin(server)
        wait_for_event(server, queued, "waits for another")
        assert server.openai.fine_tuning.jobs.cancel(queued.id).status == "cancelled"
        wait_for_event(server, job, "Step 1/")
        wait_until(lambda: server.say(COUNT) == ANSWERS[COUNT] and passes == {"forward", "backward"})
        assert any(recomputed), "the layers are not checkpointed"
        with pytest.raises(openai.BadRequestError, match="still needs this file"):
            server.openai.files.delete(job.training_file)
        assert server.engine.model_manager.grants()["training"] > 0
        with ThreadPoolExecutor() as pool:
            twice = pool.map(lambda _: server.post(f"fine_tuning/jobs/{job.id}/cancel").status_code, range(2))
        assert sorted(twice) == [200, 400] and current(server, job).status == "cancelled"
        gc.collect()
        assert not server.engine.model_manager.grants()["training"] and trained and not any(each() for each in trained)
        assert server.say(COUNT) == ANSWERS[COUNT]


def test_memory_comes_from_the_cache_and_goes_back_and_a_job_that_cannot_fit_says_why():
    gpu = SmallGPU(64)
    gpu.taken_bytes = 54 << 20
    with serve(TINY, backend=GatedBackend(gpu), cache_tokens=None, dtype="float32", eager=True) as server:
        job = begin(server, n_epochs=10_000)
        assert "GiB can be spared" in wait_for_event(server, job, "The job waits. Training needs")
        assert current(server, job).status == "queued" and server.say(COUNT) == ANSWERS[COUNT]
        gpu.taken_bytes = 0
        wait_for_event(server, job, "Step 1/")
        server.openai.fine_tuning.jobs.cancel(job.id)

        server.http.post("/unload")
        server.http.post("/load")
        alone, context = server.scheduler.capacity.pages, server.openai.models.retrieve(server.model).max_model_len
        wait_for_event(server, job := begin(server, n_epochs=10_000), "Step 1/")
        assert server.scheduler.capacity.pages < alone and gpu.free_bytes(server.engine.model_manager.grants()) >= 0
        assert server.openai.models.retrieve(server.model).max_model_len == context
        assert server.say(COUNT) == ANSWERS[COUNT]
        server.openai.fine_tuning.jobs.cancel(job.id)
        wait_until(lambda: (core := server.core) and core.runner.capacity.pages == alone)


def outcome(server, job):
    job = ended(server, job)
    steps = [each.step_number for each in server.openai.fine_tuning.jobs.checkpoints.list(job.id)]
    return (
        losses(server, job),
        steps,
        job.trained_tokens,
        Path(job.adapter_path, "adapter_model.safetensors").read_bytes(),
    )


@pytest.fixture(scope="module")
def undisturbed():
    with serve(TINY) as server:
        return outcome(server, begin(server, DATA, **SCHEDULE))


def test_a_job_steps_aside_for_a_swap_a_sleep_and_a_shutdown_and_loses_nothing(tmp_path, monkeypatch, undisturbed):
    holding = []

    def yield_to_serving(self, yield_to_serving=FrozenLayers.yield_to_serving):
        """Within an update, it only gives way until it is told to end."""
        yield_to_serving(self)
        if holding and next(tmp_path.rglob("events.jsonl")).read_bytes().count(b"Step") >= holding[0]:
            wait_until(self.limits.give_way)

    monkeypatch.setattr(FrozenLayers, "yield_to_serving", yield_to_serving)
    register(registry := tmp_path / "registry.json", "other", Entry(model_dir=MODELS / "tiny-gptq"))
    start = partial(serve, TINY, registry=registry, max_loaded_models=1, swap_wait=0)
    with start() as server:
        holding[:] = [3]
        wait_for_event(server, job := begin(server, DATA, **SCHEDULE), "Step 3/")
        assert server.say(COUNT, model="other") == ANSWERS[COUNT]
        wait_for_event(server, job, "has made room for another model")
        holding[:] = [7]
        wait_for_event(server, job, "Step 7/")
        server.http.post("/sleep")
        wait_for_event(server, job, "waits until tiny-fp16 is loaded again")
        assert not server.engine.model_manager.cores and current(server, job).status == "queued"
        holding[:] = [20]
        server.http.post("/load")
        wait_for_event(server, job, "Step 20/")
    holding.clear()
    with serve(registry=registry) as server:
        assert outcome(server, job) == undisturbed
        assert {f"Training resumes after step {n}." for n in (3, 7, 20)} <= {e.message for e in events(server, job)}


def test_a_job_resumes_after_kill_9(tmp_path, undisturbed):
    registry = tmp_path / "registry.json"
    with server_process("--model", TINY, "--registry", registry) as server:
        job = begin(server, DATA, **SCHEDULE)
        [log] = (tmp_path / "finetune" / "jobs").iterdir()
        wait_until(
            lambda: (log / "events.jsonl").exists() and b"Step 16/" in (log / "events.jsonl").read_bytes(), 0.002
        )
    with (log / "events.jsonl").open("a") as file:
        file.write('\n{"version":1,"id":"ftevent-cut sho')
    with serve(TINY, registry=registry) as server:
        found = outcome(server, job)
        assert found[0] == pytest.approx(undisturbed[0], rel=1e-4) and found[1:3] == undisturbed[1:3]
        assert any("Training resumes after step" in each.message for each in events(server, job))
        assert server.openai.files.content(job.training_file).read() == DATA
