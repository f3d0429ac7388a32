"""Models whose routed experts stay in host memory, on CPUs that act as small GPUs with late copies."""

import logging
import math
import re
from types import SimpleNamespace

import psutil
import pytest
import torch

from batching.memory.experts import HOST_HEADROOM_BYTES
from batching.ops.cpu.experts import RecordMatmul
from batching.registry.store import Entry
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.settings import ModelSettings
from benchmarks import expert_offload
from benchmarks.load import Workload, connect
from tests.support import drafts, finetune
from tests.support.adapters import error_of
from tests.support.batches import assert_nothing_stood_in
from tests.support.devices import HarshBackend, InterpretedGPU, LateCopies, PaddingGPU
from tests.support.direct import describe, load, logits_at, reference_logits, relative_error, shortfall
from tests.support.families import CASES, FULL, LINEAR, MORE_CASES, family_model
from tests.support.files import register
from tests.support.offload import EXPERT_COUNTS, LateGPU, ask_together, with_timings
from tests.support.pipeline import references_on_numbered_gpus
from tests.support.server import serve
from tests.support.speculation import fates, texts
from tests.support.swapping import states, status

# By family, the name that its config has for the count of experts.
MOE_CASES = {case: key for case, (_, own) in (CASES | MORE_CASES).items() for key in EXPERT_COUNTS if own.get(key)}
PROMPT = list(range(10, 50))
SETTINGS = {"cache_tokens": None, "lora_ranks": 0, "dtype": "float32"}


class LatePaddingGPU(LateCopies, PaddingGPU):
    pass


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """Six layers, with 1.5 MiB of experts in each and 0.1 MiB besides."""
    folder = tmp_path_factory.mktemp("big")
    sizes = {"num_hidden_layers": 6, "num_local_experts": 16, "intermediate_size": 128, "max_position_embeddings": 128}
    return folder, family_model(folder, "mixtral", **sizes)


@pytest.fixture
def stand_in_kernels():
    with references_on_numbered_gpus():
        yield


def experts_of(server):
    return status(server).models[0].experts


def assert_scores_as(reference, server, lengths=(20, 3), model=None):
    assert max(error_of(reference, *reply) for reply in ask_together(server, lengths, model)) < 1e-3


def limit_host_memory(monkeypatch, mib):
    memory = SimpleNamespace(total=psutil.virtual_memory().total, available=HOST_HEADROOM_BYTES + int(mib * 2**20))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


@pytest.mark.parametrize("case", MOE_CASES)
def test_each_family_matches_transformers_with_a_quarter_of_its_experts(case, tmp_path):
    reference = family_model(tmp_path, case, **{MOE_CASES[case]: 16})
    gpu = LatePaddingGPU()
    with serve(tmp_path, backend=HarshBackend(gpu), dtype="float32", expert_cache=0.25, cache_tokens=512) as server:
        gpu.background_jobs = 0
        assert_scores_as(reference, server, lengths=(140, 17, 2))
        experts = experts_of(server)
    assert experts.cached_share == 0.25 and experts.uses["cached"] and experts.uses["fetched"]
    assert gpu.background_jobs, "no step streamed"


@pytest.mark.usefixtures("stand_in_kernels", "eager_drafts")
def test_a_model_that_does_not_fit_is_offloaded_and_sleeps_and_drafts(big, caplog):
    (folder, reference), gpu = big, LateGPU(0, mib=7)
    with serve(folder, backend=TorchBackend(gpu), speculation="ngram", **SETTINGS) as server:
        assert_scores_as(reference, server)
        now = status(server)
        experts, [device] = now.models[0].experts, now.devices
        assert experts.host_bytes == now.host_expert_bytes == 9 << 20 and 0.1 < experts.cached_share < 0.5
        assert gpu.pool_bytes == experts.cache_bytes
        assert 6.3 * 2**20 < device.weight_bytes + device.cache_bytes + device.workspace_bytes <= 7 << 20
        assert experts.hit_rate == experts.uses["cached"] / sum(experts.uses.values()) and not experts.uses["computed"]
        metrics = server.http.get("/metrics").text
        assert float(re.search(r"batching_expert_cache_hit_ratio{.*} (\S+)", metrics)[1]) == experts.hit_rate
        assert float(re.search(r'batching_host_used_bytes{use="experts"} (\S+)', metrics)[1]) == 9 << 20
        [running] = server.http.get("/api/ps").json()["models"]
        assert running["size_vram"] < 7 << 20 < 9 << 20 < running["size"]

        before = texts(server, max_tokens=12, temperature=0)
        assert fates(server)["accepted"] and server.core.runner.graphs.replays
        pinned_bytes = gpu.pinned_bytes
        server.http.post("/sleep")
        assert gpu.pinned_bytes - pinned_bytes == now.models[0].weight_bytes, "the experts were copied again"
        assert status(server).asleep_bytes > 9 << 20 and not experts_of(server).cache_bytes
        assert texts(server, max_tokens=12, temperature=0) == before
        assert server.complete(PROMPT, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
        assert server.complete(PROMPT, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 32
        assert experts_of(server).uses["cached"] > experts.uses["cached"]
    assert "SLOW PATH" not in caplog.text


@pytest.mark.usefixtures("eager_drafts")
def test_an_mtp_head_with_experts_of_its_own_drafts_for_an_offloaded_model(tmp_path, monkeypatch):
    monkeypatch.setattr("batching.scheduling.speculative.ngram.NgramProposer.propose", lambda *_: ())
    sizes = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "num_experts": 16}
    model = family_model(tmp_path, "qwen3_5_moe", tie_word_embeddings=True, **sizes)
    drafts.save_with_head(model, drafts.random_mtp_head(model), tmp_path)
    settings = {"dtype": "float32", "expert_cache": 0.25, "cache_tokens": 512, "speculation": "auto"}
    with serve(tmp_path, backend=HarshBackend(LatePaddingGPU()), **settings) as server:
        tokens = server.complete(PROMPT, max_tokens=12, extra_body={"return_token_ids": True}).choices[0].token_ids
        assert shortfall(model, PROMPT, tokens) < 1e-3
        assert any(fates(server).values()) and experts_of(server).hit_rate


@pytest.mark.usefixtures("stand_in_kernels")
def test_two_gpus_share_the_layers_and_a_model_that_fits_them_stays_whole(big):
    folder, reference = big
    with serve(folder, backend=TorchBackend(LateGPU(0, 3), LateGPU(1, 5)), **SETTINGS) as server:
        assert_scores_as(reference, server)
        [model] = status(server).models
        assert [share.layers for share in model.split] == [2, 4] and model.experts.host_bytes == 9 << 20
        assert 0 < model.experts.hit_rate < 1
    with serve(folder, backend=TorchBackend(LateGPU(0, 7), LateGPU(1, 7)), **SETTINGS) as server:
        assert status(server).models[0].split and not experts_of(server)


@pytest.mark.usefixtures("stand_in_kernels")
def test_two_offloaded_models_take_turns(big, tmp_path):
    folder, reference = big
    for name, context in ("a", 128), ("b", 64):
        register(tmp_path / "r.json", name, Entry(model_dir=folder, settings=ModelSettings(max_seq_len=context)))
    with serve("a", registry=tmp_path / "r.json", backend=TorchBackend(LateGPU(0, 7)), **SETTINGS) as server:
        for name, other in "ba", "ab":
            assert_scores_as(reference, server, (5,), name)
            assert states(server) == {name: "loaded", other: "asleep"}


@pytest.mark.usefixtures("stand_in_kernels")
def test_a_host_that_is_too_small_for_all_experts_takes_whole_layers(big, monkeypatch):
    limit_host_memory(monkeypatch, mib=8)
    with serve(big[0], backend=TorchBackend(LateGPU(0, 7), Device()), **SETTINGS) as server:
        assert status(server).models[0].split[-1].device == "cpu" and not experts_of(server)


@pytest.mark.usefixtures("stand_in_kernels")
def test_refusals_name_their_cause(big, tmp_path, monkeypatch):
    limit_host_memory(monkeypatch, mib=8)
    entries = {"any": {}, "whole": {"expert_cache": 1}, "most": {"expert_cache": 0.9}}
    entries["sharded"] = {"expert_cache": 0.5, "tensor_parallel": 2}
    for name, settings in entries.items():
        register(tmp_path / "r.json", name, Entry(model_dir=big[0], settings=ModelSettings(**settings)))
    with serve(registry=tmp_path / "r.json", backend=TorchBackend(LateGPU(0, 7)), **SETTINGS) as server:
        said = {name: server.post("completions", model=name, prompt="x").text for name in entries}
    assert "on the host for the routed experts: 0.01 GiB needed" in said["any"]
    assert "on GPU 0 for the weights" in said["whole"] and "Lower --expert-cache" in said["most"]
    assert "--expert-cache does not work with --tensor-parallel" in said["sharded"]


@pytest.mark.usefixtures("stand_in_kernels")
def test_fine_tuning_is_refused(big):
    with serve(big[0], backend=TorchBackend(LateGPU(0, 7)), template="chatml", **SETTINGS) as server:
        job = finetune.ended(server, finetune.begin(server, **finetune.SMALL), "failed")
    assert "its routed experts are in host memory" in job.error.message


@pytest.mark.usefixtures("stand_in_kernels")
async def test_the_benchmarks_limits_follow_from_the_hit_rate_and_the_bus(big, monkeypatch):
    monkeypatch.setattr(expert_offload, "LONG_PROMPT", 8)
    rates = expert_offload.Rates(memory=math.inf, bus=9 << 20)  # all experts in a second
    with serve(big[0], backend=TorchBackend(LateGPU(0, 7)), expert_cache=0.25, stream_interval=0, **SETTINGS) as server:
        async with connect() as session:
            workload = Workload(session, server.url, None, highest_token=383, tokens=6, repeats=1)
            decode = await expert_offload.decode_row(workload, big[0], rates)
            prefill = await expert_offload.prefill_row(workload, rates, resident_rate=math.inf)
    assert decode.limit == pytest.approx(8 / (1 - decode.hit_rate)) and prefill.limit == pytest.approx(2048 / 0.75)


@pytest.mark.usefixtures("stand_in_kernels")
def test_without_pinned_memory_steps_run_eagerly(big, caplog):
    class Stingy(LateGPU):
        def pin(self, tensor):
            if self.pinned_bytes > 4 << 20:
                raise RuntimeError("CUDA error 2")
            return super().pin(tensor)

    with serve(big[0], backend=TorchBackend(Stingy(0, 7)), **SETTINGS) as server:
        assert_scores_as(big[1], server)
        assert not server.core.runner.graphs.replays and "the experts of only 3 of 6 layers" in caplog.text


@pytest.mark.usefixtures("stand_in_kernels")
@pytest.mark.parametrize(("cpu_s", "computes"), [(1, True), (4, False)])
def test_the_cpu_computes_misses_only_where_it_is_faster(cpu_s, computes, big):
    backend = TorchBackend(with_timings(LateGPU(0, 7), fetch_s=3, cpu_s=cpu_s), Device())
    with serve(big[0], backend=backend, **SETTINGS) as server:
        assert_scores_as(big[1], server, (2, 3))
        uses = experts_of(server).uses
    assert uses["fetched"] and bool(uses["computed"]) == computes


def test_the_cpu_stays_out_under_device_cuda_and_deterministic(big):
    def may_use_cpu(*others, **settings):
        backend = TorchBackend(LateGPU(0, 7), *others)
        return backend.open(describe(big[0], **settings), 7 << 20).load_plan.may_use_cpu

    assert may_use_cpu(Device()) and not may_use_cpu() and not may_use_cpu(Device(), deterministic=True)


@pytest.mark.usefixtures("stand_in_kernels")
def test_a_wrong_cpu_kernel_is_not_used(big, monkeypatch, caplog):
    real = RecordMatmul.__init__
    monkeypatch.setattr(RecordMatmul, "__init__", lambda self, records, *rest: real(self, records.flip(0), *rest))
    backend = TorchBackend(with_timings(LateGPU(0, 7), fetch_s=3, cpu_s=1), Device())
    with serve(big[0], backend=backend, **SETTINGS):
        assert "the CPU's kernel failed its check" in caplog.text


def test_triton_kernels_and_the_cpu_in_recorded_graphs(tuned_device, short_warmup, tmp_path, monkeypatch, caplog):
    """Each size of step comes twice or more, so that the later ones replay the first's graph with other experts."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("batching.types.memory._LEAST_STREAMING_TOKENS", 3)
    monkeypatch.setattr("batching.types.memory._STREAMING_VISITS", 0)
    reference = family_model(tmp_path, "gpt_oss", num_local_experts=8, intermediate_size=32)
    prompt, ends = list(range(9, 19)), [3, 6, 7, 8, 9, 10]
    if isinstance(tuned_device, InterpretedGPU):
        tuned_device = type("Late", (LateCopies, InterpretedGPU), {})()
    backend = TorchBackend(with_timings(tuned_device, fetch_s=3, cpu_s=2), Device())
    runner = load(tmp_path, backend, dtype="float16", max_input_len=3, expert_cache=0.25)
    expected = reference_logits(reference, prompt)[[end - 1 for end in ends]]
    assert relative_error(logits_at(runner, prompt, ends), expected) < 0.02
    assert torch.all(runner.decoder.host_experts.counts > 0) and "which computes 60% of them" in caplog.text
    assert_nothing_stood_in(runner, caplog)
