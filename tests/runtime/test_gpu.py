"""Every line of `GPU`, and the graphs on it, against a stand-in for torch.cuda."""

import gc
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch

from batching.memory.ledger import GIB, gpu_budget, headroom
from batching.runtime import cuda_graphs
from batching.runtime.cuda_graphs import GraphCache
from batching.runtime.device import GPU, open_devices
from batching.settings import ServerSettings
from tests.support.cuda import TOTAL_BYTES, StandInCuda


@pytest.fixture
def cuda(monkeypatch):
    stand_in = StandInCuda()
    stand_in.install(monkeypatch)
    monkeypatch.setattr(GPU, "in_use", weakref.WeakSet())
    with stand_in:
        yield stand_in


@pytest.fixture
def gpu(cuda):
    gpu = GPU(0)
    gpu.enter_thread()
    return gpu


def nothing():
    pass


def test_a_background_job_runs_on_a_second_stream_between_two_waits(cuda, gpu):
    streams = []
    join = gpu.in_background(lambda: streams.append(cuda.streams[0]))
    [background] = streams
    assert cuda.streams[0] is gpu.stream is not background and cuda.calls == [(background, "waits for", gpu.stream)]
    join()
    assert cuda.calls[1:] == [(gpu.stream, "waits for", background)]


def test_each_gpu_is_described_and_gets_one_stream_of_its_own(cuda):
    first, second = open_devices(ServerSettings())[:2]
    assert (first.name, second.label) == ("cuda:0 (NVIDIA GeForce RTX 3090, 24 GiB)", "gpu1")
    assert (first.capability, first.processors) == ((8, 6), 82) and "RTX-3090" in first.cache_folder.name
    first.enter_thread()
    streams = []
    for _ in range(2):
        with second.current():
            assert cuda.current == 1
            streams.append(cuda.streams[1])
    assert cuda.current == 0 and streams[0] is streams[1] is not None
    first.release_memory()
    assert sorted(cuda.calls[:2]) == ["synchronize 0", "synchronize 1"] and cuda.calls[2:] == ["empty_cache"]


def test_free_memory_leaves_headroom_and_heeds_the_limit(cuda, gpu):
    assert gpu.free_bytes({"workspace": 2 * GIB, "training": GIB}) == 18 * GIB - headroom(TOTAL_BYTES)
    gpu.limit_bytes = 8 * GIB
    assert gpu.free_bytes({}) == gpu_budget(8 * GIB, 3 * GIB) and "empty_cache" in cuda.calls


def test_pinned_memory_is_registered_for_as_long_as_a_view_of_it_lives(cuda, gpu):
    original = torch.randn(5, 3).half()
    row = gpu.pin(original)[2]
    assert torch.equal(row, original[2]) and list(cuda.registered.values()) == [original.nbytes]
    del row
    assert not cuda.registered


def test_a_refusal_to_pin_leaves_no_error_for_the_next_launch(cuda, gpu):
    cuda.can_register = False
    with pytest.raises(RuntimeError, match="CUDA error 2"):
        gpu.pin(torch.ones(4))
    torch.ones(1, device=gpu.torch)


def test_copies_events_and_timing(cuda, gpu):
    assert gpu.fetch(gpu.stage(np.arange(3))).tolist() == [0, 1, 2] and cuda.calls == ["pin_memory"]
    durations_ms = iter([9, 2, 1, 3, 2])

    def job():
        cuda.clock_ms += next(durations_ms)

    assert gpu.time(job) == pytest.approx(0.002)


def test_graphs_share_a_pool_and_are_dropped_on_all_gpus_together(cuda, gpu):
    other = GPU(1)
    own, others = GraphCache(gpu, enabled=True), GraphCache(other, enabled=True)
    for _ in range(2):
        for key in (1, 2, 1):
            own.run(key, nothing)
        with other.current():
            others.run(1, nothing)
        assert sorted(len(graphs) for graphs in cuda.pools.values() if graphs) == [1, 2]
        gpu.drop_graphs()
        assert not any(cuda.pools.values())
    assert (own.replays, others.replays, cuda.calls.count("replay")) == (2, 0, 2)


def test_a_forgotten_owner_takes_no_graph_and_no_pool_with_it(cuda, gpu):
    GraphCache(gpu, enabled=True).run(1, nothing)
    gc.collect()
    assert "destroy a graph" not in cuda.calls
    gpu.capture(nothing)()


def test_no_garbage_is_collected_during_a_capture(cuda, gpu):
    def body():
        garbage = [torch.cuda.CUDAGraph()]
        garbage.append(garbage)
        del garbage
        return [[] for _ in range(20 * gc.get_threshold()[0])]  # enough to start a collection

    gpu.capture(body)()
    assert gc.isenabled()


@pytest.mark.parametrize("is_noticed", [True, False])
def test_after_a_spoiled_capture_random_numbers_the_allocator_and_captures_work(is_noticed, cuda, gpu):
    def body():
        with suppress(*() if is_noticed else (RuntimeError,)):
            gpu.synchronize()

    with pytest.raises(RuntimeError, match="not permitted" if is_noticed else "previous error"):
        gpu.capture(body)
    torch.randn(1, device=gpu.torch)
    gpu.release_memory()
    gpu.capture(nothing)()
    assert gc.isenabled()


def test_a_capture_that_lacks_memory_is_tried_again_and_spares_the_other_graphs(cuda, gpu, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "RUNS_BETWEEN_ATTEMPTS", 2)
    graphs, shortages = GraphCache(gpu, enabled=True), 1

    def hungry():
        nonlocal shortages
        if cuda.capturing and shortages:
            shortages -= 1
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def replays(key):
        before = graphs.replays
        graphs.run(key, hungry)
        return graphs.replays > before

    assert [replays("small") for _ in range(2)] == [False, True]
    assert "empty_cache" in cuda.calls and "SLOW PATH" not in caplog.text
    shortages = 4
    assert not replays("big") and replays("small")
    assert [replays("big") for _ in range(7)] == [False] * 6 + [True]
    assert caplog.text.count("SLOW PATH") == 1
