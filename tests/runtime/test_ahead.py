"""What a GPU does ahead of requests: choosing launch shapes and capturing graphs. And what it spares each step."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from batching.ops.triton import tuning
from batching.ops.triton.launch import Launch, intercept_launches
from batching.runtime import attention_workload, kernel_warmup
from batching.runtime.backend import TorchBackend
from batching.runtime.batch_size import BatchSize, cuda_graph_sizes
from batching.runtime.device import Device
from batching.runtime.runner import DecoderRunner
from batching.runtime.step_buffers import GraphKey
from batching.types.memory import Capacity, DeviceDefaults
from batching.types.step import ScheduledTokens, StepPlan
from tests.support.devices import HarshBackend, PaddingGPU
from tests.support.direct import load, logits_at, relative_error
from tests.support.families import family_model
from tests.support.files import ANSWERS, COUNT, MODELS, TINY
from tests.support.pipeline import CutBackend, NumberedGPU, references_on_numbered_gpus
from tests.support.server import serve, wait_until


class EarlyGPU(PaddingGPU):
    """The other stand-ins spare their tests the time that this takes."""

    captures_ahead = True
    defaults = DeviceDefaults(step_tokens=32, rows=10, cache_bytes=1 << 20)


@pytest.mark.parametrize(("step_tokens", "rows"), [(16, 4), (100, 40), (2048, 256), (3000, 700)])
def test_every_padded_size_is_listed(step_tokens, rows):
    capacity, rng = Capacity(4096, step_tokens, rows, 1, speculates=True), random.Random(0)
    listed = set(cuda_graph_sizes(capacity))
    assert BatchSize.largest(capacity) in listed
    for _ in range(2000):
        decodes = rng.randrange(rows)
        assert BatchSize(decodes + 1, decodes + 1, 0).padded(capacity) in listed
        assert BatchSize(rng.randint(decodes + 2, step_tokens), decodes + 1, 1).padded(capacity) in listed
        tokens = rng.randint(2, min(64, capacity.logit_rows))
        assert BatchSize.decode(tokens).padded(capacity) in listed


def test_the_first_requests_steps_are_replayed_and_captures_count_in_no_metric():
    backend = HarshBackend(EarlyGPU())
    runner = load(TINY, backend).inner
    before = Counter(backend.launches)
    logits_at(runner, list(range(22)), [20, 21, 22])
    assert Counter(backend.launches) - before == {"graph": 6}
    before = Counter(backend.launches)
    runner.capture_next()
    assert Counter(backend.launches) == before


def test_the_other_sizes_are_captured_while_idle_and_again_after_a_wake():
    gpu = EarlyGPU()
    with serve(TINY, backend=HarshBackend(gpu)) as server:
        for _ in range(2):
            assert server.say(COUNT) == ANSWERS[COUNT]
            runner = server.core.runner.inner
            wanted = {GraphKey(size) for size in cuda_graph_sizes(runner.capacity)}
            assert not all(key.size.is_common for key in wanted)
            wait_until(lambda runner=runner, wanted=wanted: wanted <= set(gpu.graphs[runner.graphs].copy()))
            assert server.say(COUNT) == ANSWERS[COUNT]
            server.http.post("/sleep")


@pytest.mark.parametrize("ends_on_cpu", [False, True])
def test_a_split_model_captures_ahead_on_each_gpu(ends_on_cpu):
    with references_on_numbered_gpus():
        first, further = NumberedGPU(0), Device() if ends_on_cpu else NumberedGPU(1)
        first.captures_ahead = True
        runner = load(TINY, CutBackend([first, further], [1]))
    while runner.has_graphs_to_capture:
        runner.capture_next()
    if further.is_gpu:
        assert {key.size for key in further.graphs[runner.stages[0].graphs]} == set(cuda_graph_sizes(runner.capacity))
    assert relative_error(*(logits_at(each, [9, 8, 7], [2, 3]) for each in (runner, load(TINY)))) < 0.02


def test_padding_is_routed_to_no_expert(tmp_path):
    family_model(tmp_path, "qwen3_5_moe")
    backend, routed = HarshBackend(), []
    kernels = backend.candidate_kernels()

    def spy(slots, routes, *shared):
        routed.append(routes.experts)
        return kernels.combine(slots, routes, *shared)

    backend.candidate_kernels = lambda: replace(kernels, combine=spy)
    logits_at(load(tmp_path, backend).inner, [9, 8, 7], [3])
    assert len(routed[-1]) == 16 and (routed[-1][:3] >= 0).all() and (routed[-1][3:] == -1).all()


@pytest.fixture
def dry(triton, monkeypatch):
    """Triton's launches are listed, and neither compiled nor run."""
    monkeypatch.setattr(Launch, "compile", lambda launch: None)
    monkeypatch.setattr(kernel_warmup.Warmup, "verify", lambda self, kernels, matmuls: kernels)
    monkeypatch.setattr(DecoderRunner, "capture_common_graphs", lambda runner: None)
    tuning.forget_choices()
    launches = []
    with intercept_launches(launches.append):
        yield launches
    tuning.forget_choices()


def test_a_load_times_attention_at_size_and_the_next_start_reads_the_choice(dry, tmp_path, monkeypatch):
    class Timed(PaddingGPU):
        """The more keys in a tile, the faster."""

        cache_folder = tmp_path

        def time(self, job):
            job()
            timed.append(dry[-1])
            return 1 / dry[-1].constants.get("KEYS", 1)

    monkeypatch.setattr(kernel_warmup, "require_agreement", lambda found, expected: None)
    monkeypatch.setattr(attention_workload, "MOST_SEQUENCES", 2)
    for is_first in (True, False):
        timed = []
        tuning.forget_choices()
        runner = load(TINY, TorchBackend(Timed(), eager=True), dtype="float16")
        assert {each.kernel.fn.__name__ for each in timed} == (
            {"decode_kernel", "prefill_kernel"} if is_first else set()
        )
        assert all(each.args[7].max() == 1023 for each in timed)
        dry.clear()
        logits_at(runner, [9, 8, 7], [3])
        assert {each.constants["KEYS"] for each in dry if "KEYS" in each.constants} == {64}
    assert len(json.loads((tmp_path / "tuning.json").read_text())) == 2


class TorchLaunches(TorchDispatchMode):
    """Lists the operations that would launch on a GPU."""

    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self._launches.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "in_layers"), [("tiny-gptq", 2 * (6 + 4)), ("gguf/qwen3_5.gguf", 7 + 6 + 2 * 4)])
def test_a_decode_step_makes_few_launches_outside_its_layers(name, in_layers, dry):
    runner = load(MODELS / name, TorchBackend(PaddingGPU()), kernels="triton", dtype="float16")
    logits_at(runner, [9], [1])
    dry.clear()
    with TorchLaunches(dry):
        runner.forward(StepPlan((), (ScheduledTokens(0, 1, 1, samples=True),)))
    assert in_layers < len(dry) <= in_layers + 11
