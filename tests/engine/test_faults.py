"""Faults, injected behind the real server."""

import math
import shutil
import time
from functools import partial
from pkgutil import resolve_name

import openai
import pytest
import torch

from batching.registry.store import Entry
from tests.support.devices import HarshBackend, SmallGPU
from tests.support.direct import holds_nothing
from tests.support.files import ANSWERS, COUNT, MODELS, TINY, edit_weights, register, variant
from tests.support.gated import GatedBackend
from tests.support.server import serve, wait_until

PLANETS = "Name the planets."
MARKED_SEED = 13


def exhaust_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def before_sampling(backend, fault):
    """Calls `fault(runner, plan)` in the middle of each step, in every runner that the backend starts."""
    open_model = backend.open

    def start(start_runner, capacity):
        runner = start_runner(capacity)
        runner.sample = lambda plan, sample=runner.sample: (fault(runner, plan), sample(plan))
        return runner

    def open_with_fault(*arguments):
        handle = open_model(*arguments)
        handle.start = partial(start, handle.start)
        return handle

    backend.open = open_with_fault
    return backend


def together(server, backend, threads, *calls):
    """Their first steps wait until all have arrived, in this order."""
    backend.steps.allow(0)
    futures = []
    for call in calls:
        futures.append(threads.submit(call))
        wait_until(lambda: len(server.core.sequences) == len(futures))
    backend.steps.allow(None)
    return futures


def streamed(server, text, **fields):
    return "".join(chunk.choices[0].delta.content or "" for chunk in server.chat(text, stream=True, **fields))


@pytest.mark.parametrize("make_backend", [GatedBackend, HarshBackend])
def test_replies_go_on_unchanged_after_steps_that_ran_out_of_memory(make_backend, threads, caplog):
    steps, failing = [], set()

    def fault(runner, plan):
        steps.append(plan)
        if len(steps) in failing:
            exhaust_memory()

    def replies():
        sampled = {"temperature": 2, "seed": 1, "max_tokens": 20, "frequency_penalty": 1}
        asked = [
            lambda: streamed(server, COUNT),
            lambda: server.say(PLANETS, **sampled),
            lambda: server.say(COUNT, extra_body={"guided_regex": "one(, [a-z]+){9}!"}),
            lambda: len(server.complete([5] * 90, echo=True, logprobs=0, max_tokens=9).choices[0].logprobs.tokens),
        ]
        return list(threads.map(lambda ask: ask(), asked))

    with serve(TINY, backend=before_sampling(make_backend(), fault), max_input_len=32, dtype="float32") as server:
        expected = replies()
        failing.update(len(steps) + later for later in (2, 14))
        assert replies() == expected and expected[::3] == [ANSWERS[COUNT], 99]
        wait_until(lambda: server.scheduler.idle)
        assert holds_nothing(server.scheduler)
    assert caplog.text.count("ran out of memory") == 2 and "Traceback" not in caplog.text


def test_steps_and_the_cache_shrink_until_they_fit_and_grow_back_later():
    def fault(runner, plan):
        if sum(work.tokens for work in plan.work) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    backend, skipped_s = before_sampling(GatedBackend(SmallGPU(9)), fault), [0]
    settings = {"cache_tokens": None, "dtype": "float32", "max_seq_len": 128, "speculation": "off"}
    with serve(TINY, backend=backend, clock=lambda: time.monotonic() + skipped_s[0], **settings) as server:
        before = server.scheduler.capacity
        assert server.say(COUNT) == ANSWERS[COUNT]
        assert server.scheduler.prefill_halvings == 2 and server.scheduler.capacity.pages < before.pages
        assert server.scheduler.capacity.context_tokens == 128 and len(backend.loaded) == 1
        skipped_s[0] = 601
        server.complete([5], max_tokens=1)
        wait_until(lambda: any(core.scheduler.capacity == before for core in server.cores))
        assert server.scheduler.prefill_halvings == 0


def test_a_request_that_always_runs_out_of_memory_fails_alone(backend, threads):
    def fault(runner, plan):
        if any(work.prompt_logprob_tokens for work in plan.work):
            exhaust_memory()

    with serve(TINY, backend=before_sampling(backend, fault)) as server:
        older, greedy, younger = together(
            *(server, backend, threads),
            lambda: server.say(COUNT),
            lambda: server.complete([5] * 9, echo=True, logprobs=1),
            lambda: server.say(PLANETS),
        )
        with pytest.raises(openai.InternalServerError, match="runs out of memory"):
            greedy.result()
        assert (older.result(), younger.result()) == (ANSWERS[COUNT], ANSWERS[PLANETS])


@pytest.fixture(scope="module")
def shared():
    backend = GatedBackend()
    with serve(TINY, backend=backend, stream_interval=0) as server:
        yield server, backend


class Panic(BaseException):
    """As Rust's panics arrive."""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("place", "call", "error", "fields"),
    [
        ("runtime.sampling.constraint.ConstraintState.__init__", 1, ValueError, {"guided_regex": ".{99}"}),
        ("runtime.sampling.constraint.ConstraintState.allowed_tokens", 5, Panic, {"guided_regex": ".{99}"}),
        ("runtime.sampling.constraint.ConstraintState.advance", 5, ValueError, {"guided_regex": ".{99}"}),
        ("runtime.sampling.logits_processors.apply_penalties", 5, ValueError, {"dry_multiplier": 1}),
        ("runtime.sampling.extra_samplers.Truncation.at", 5, ValueError, {"typical_p": 0.5, "temperature": 0.1}),
        ("text.parsers.output_parser.ChatOutputParser.feed", 2, ValueError, {}),
    ],
)
def test_an_exception_in_one_requests_code_fails_it_alone(
    place, call, error, fields, stream, shared, threads, monkeypatch
):
    (server, backend), calls, original = shared, [], resolve_name(f"batching.{place}")

    def faulty(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise error("injected")
        return original(*arguments)

    monkeypatch.setattr(f"batching.{place}", faulty)
    core = server.core
    healthy, failing = together(
        *(server, backend, threads),
        lambda: server.complete("x", max_tokens=12, extra_body={"ignore_eos": True}),
        lambda: (partial(streamed, server) if stream else server.say)(COUNT, extra_body=fields),
    )
    with pytest.raises(openai.APIError, match="injected") as raised:
        failing.result()
    is_event = not isinstance(raised.value, openai.InternalServerError)
    assert is_event == (stream and call > 1)
    assert healthy.result().usage.completion_tokens == 12
    wait_until(lambda: server.scheduler.idle)
    assert server.core is core and holds_nothing(server.scheduler)


def test_nan_in_one_stream_is_its_error_event_and_stays_out_of_the_prefix_cache(backend, threads):
    def fault(runner, plan):
        for sequence, held in list(server.scheduler.cache.page_managers[0].held.items()):
            if sequence.request.seed == MARKED_SEED and len(sequence.tokens) > 40:
                for [pool] in runner.caches.pools.values():
                    pool[:, :, held.pages[0]] = math.nan

    with serve(TINY, backend=before_sampling(backend, fault), stream_interval=0) as server:
        healthy, failing = together(
            *(server, backend, threads),
            lambda: server.say(PLANETS),
            lambda: streamed(server, COUNT, seed=MARKED_SEED),
        )
        with pytest.raises(openai.APIError, match="not finite") as raised:
            failing.result()
        assert not isinstance(raised.value, openai.APIStatusError) and healthy.result() == ANSWERS[PLANETS]
        wait_until(lambda: server.scheduler.idle)
        assert server.say(COUNT) == ANSWERS[COUNT]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def test_a_damaged_checkpoint_is_named_and_other_models_still_serve(tmp_path, backend):
    def narrowed(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] = tensors["model.layers.1.mlp.up_proj.weight"][:-8]

    harms = {
        "cut/model.safetensors": partial(cut, size=-100),
        "empty/model.safetensors": partial(cut, size=0),
        "pointer/model.safetensors": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "narrow/model.safetensors": lambda path: edit_weights(path.parent, narrowed),
        "other/model.safetensors": partial(shutil.copy, MODELS / "formats" / "fp8-experts" / "model.safetensors"),
        "config/config.json": partial(cut, size=50),
        "tokenizer/tokenizer.json": partial(cut, size=500),
        "gguf/model.gguf": lambda path: path.write_bytes((MODELS / "gguf" / "llama.gguf").read_bytes()[:-500]),
    }
    registry = tmp_path / "registry.json"
    register(registry, "sound", Entry(model_dir=TINY))
    for file, harm in harms.items():
        path = tmp_path / file
        folder = variant(path.parent)
        harm(path)
        register(registry, folder.name, Entry(model_dir=path if path.suffix == ".gguf" else folder))
    with serve("sound", registry=registry, backend=backend) as server:
        for file in harms:
            refusal = server.post("completions", model=file.split("/")[0], prompt="x", stream=True)
            assert refusal.status_code == 500 and str(tmp_path / file) in refusal.json()["error"]["message"]
        assert server.say(COUNT) == ANSWERS[COUNT] and backend.loaded == ["sound"]
        assert server.http.get("/health").status_code == server.http.get("/v1/models").status_code == 200
        shutil.copy(TINY / "model.safetensors", tmp_path / "cut")
        assert server.say(COUNT, model="cut") == ANSWERS[COUNT]
