"""The tuned path: in Triton's interpreter over gloo, and on GPUs over NCCL."""

import os

import pytest
import torch

from batching.cli.fit import describe_fit
from batching.distributed.tensor.model import TensorParallelModel, TensorParallelRunner
from batching.errors import ModelError
from batching.runtime import backend as backends
from batching.runtime.backend import TorchBackend
from batching.runtime.device import GPU, Device
from benchmarks.random_model import Shape, write
from tests.support.direct import describe
from tests.support.files import COUNT, MODELS, SAID, TINY
from tests.support.server import serve
from tests.support.worker_devices import TESTS_PROCESS, PlainGPU, QuickGPU


def test_each_gpu_has_a_ledger_and_the_cache_fits_the_smaller(reused_workers):
    backend = TorchBackend(PlainGPU(64), PlainGPU(6), Device())
    with serve(TINY, backend=backend, tensor_parallel=2, dtype="float32", cache_tokens=None) as server:
        assert server.say(COUNT) == SAID[COUNT]
        grants = [server.engine.model_manager.grants(device) for device in range(3)]
        assert grants[0] == grants[1] and 5 << 20 < grants[1].total() <= 6 << 20 and not grants[2].total()
        assert grants[0]["weights"] < 0.7 * (TINY / "model.safetensors").stat().st_size


def test_too_few_gpus():
    with pytest.raises(ModelError, match="--tensor-parallel 2 needs 2 GPUs, and the server has 1"):
        TorchBackend(PlainGPU(64), Device()).open(describe(TINY, tensor_parallel=2), 1 << 30)


def test_the_fit_is_told_for_each_gpu():
    whole, halves = (describe_fit(describe(TINY, tensor_parallel=n), None, None, (8, 8)) for n in (1, 2))
    assert halves.startswith("In 2 workers, on ") and halves.splitlines()[2] == whole.splitlines()[2]  # the cache


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs run their own tests instead")
def test_kernels_and_graphs(triton, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(TESTS_PROCESS, str(os.getpid()))
    write(tmp_path, Shape(layers=1, hidden=256, feed_forward=256, kv_heads=1, vocabulary=288), "exl2")
    backend = TorchBackend(QuickGPU(), QuickGPU())
    with serve(tmp_path, backend=backend, tensor_parallel=2, cache_tokens=64, max_seq_len=64) as server:
        found = server.complete([9, 8, 7], max_tokens=4, logprobs=1).choices[0].logprobs
    with serve(tmp_path) as server:
        expected = server.complete([9, 8, 7], max_tokens=4, logprobs=1).choices[0].logprobs
    assert found.tokens == expected.tokens and found.token_logprobs == pytest.approx(expected.token_logprobs, abs=0.02)
    assert backend.launches["graph"] and "SLOW PATH" not in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it takes two GPUs")
@pytest.mark.parametrize("name", ["tiny-fp16", "tiny-awq", "tiny-exl2-high"])
def test_two_gpus(name):
    backend = TorchBackend(GPU(0), GPU(1))
    with serve(MODELS / name, backend=backend, tensor_parallel=2) as server:
        assert server.say(COUNT) == SAID[COUNT]
    assert backend.launches["graph"]


@pytest.mark.gpu
def test_one_worker_captures_nccl_in_its_graphs(monkeypatch):
    """All that a single GPU can show."""
    monkeypatch.setattr(
        backends, "NativeModel", lambda load_plan, gpu, eager: TensorParallelModel(load_plan, [gpu], eager, 8 << 30)
    )
    backend = TorchBackend(GPU(0))
    with serve(MODELS / "tiny-gptq", backend=backend) as server:
        assert server.say(COUNT) == SAID[COUNT] and isinstance(server.core.runner, TensorParallelRunner)
    assert backend.launches["graph"]
