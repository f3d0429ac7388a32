"""What fits, told without torch."""

import os
import re
from types import SimpleNamespace

import pytest

from batching.cli.fit import describe_fit
from batching.errors import DeviceError, ModelError
from benchmarks.random_gguf import SHAPES, write
from tests.support.direct import describe, load
from tests.support.files import TINY


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model.gguf"
    write(path, SHAPES["27b"], sparse=True)
    return path


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 3090, 24576'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def test_a_27b_hybrid_on_a_24_gib_gpu(hybrid, gpu):
    said = describe_fit(describe(hybrid, cache_tokens=None), None, None)
    assert "RTX 3090 (24 GiB)" in said and "68.0 KiB a token, and up to 146.8 MiB a request" in said
    assert int(re.search(r"([\d,]+) tokens, shrunk from 262,144", said)[1].replace(",", "")) > 56000


@pytest.mark.parametrize(
    ("limit", "settings", "message"),
    [
        (12, {}, r"under --memory-limit 12 for the weights: 15\.\d+ GiB needed, 10\.75 GiB free"),
        (None, {"max_seq_len": 200000}, r"--max-seq-len is 200000, but the cache holds only \d+ tokens"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(limit, settings, message, hybrid, gpu):
    with pytest.raises(ModelError, match=message):
        describe_fit(describe(hybrid, cache_tokens=None, **settings), "cuda", limit)


def test_what_is_too_big_for_a_gpu_is_split(hybrid, gpu):
    model = describe(hybrid, cache_tokens=None, max_seq_len=65536)
    said = describe_fit(model, "cuda", None, (8, 24))
    first, second = map(
        int, re.search(r"about (\d+) on .*3090.* within 8 GiB .*, (\d+) on a GPU within 24", said).groups()
    )
    assert first + second == 64 and 0 < first < 16 and "65,536 tokens" in said
    said = describe_fit(describe(hybrid, cache_tokens=None), None, 16)
    assert 0 < int(re.search(r"(\d+) on the CPU, which is slow", said)[1]) < 16


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model.gguf"
    write(path, SHAPES["35b-a3b"], sparse=True)
    return describe(path, cache_tokens=None)


def host_of(monkeypatch, gib):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=gib << 30))


def test_a_35b_a3b_keeps_its_experts_in_host_memory_on_12_gib_but_not_on_24(moe, gpu, monkeypatch):
    host_of(monkeypatch, 32)
    said = describe_fit(moe, None, 12)
    assert 35 < int(re.search(r"experts      16\.\d GiB in host memory, (\d+)% of them cached", said)[1]) < 50
    assert "32,768 tokens, shrunk" in said and "tokens a second, over PCIe 4 x16" in said
    assert "host memory" not in describe_fit(moe, None, None)


def test_a_host_that_is_too_small_for_the_experts(moe, gpu, monkeypatch):
    host_of(monkeypatch, 16)
    with pytest.raises(ModelError, match=r"on the host for the routed experts: 16\.\d+ GiB needed, 14\.00 GiB free"):
        describe_fit(moe, "cuda", 12)
    assert "on the CPU, which is slow" in describe_fit(moe, None, 12)


def test_on_a_cpu_it_says_what_a_load_then_finds():
    capacity = load(TINY, cache_tokens=None).capacity
    said = describe_fit(describe(TINY, cache_tokens=None), "cpu", None)
    assert f"{capacity.rows} requests, which share {capacity.pages * 16:,} tokens" in said


def test_a_gpu_that_is_not_there_needs_a_limit(gpu):
    assert "a GPU under --memory-limit 8" in describe_fit(describe(TINY), "cuda:3", 8)
    with pytest.raises(DeviceError, match="lists 1 GPUs"):
        describe_fit(describe(TINY), "cuda:3", None)
