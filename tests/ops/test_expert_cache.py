"""The kernels for experts in host memory: the cache's table, the fetch, and the matmuls that read records."""

import dataclasses
import random
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch

from batching.ops.cpu.experts import RecordMatmul, can_read
from batching.ops.expert_records import LINE_WORDS, CachedExperts, RecordWriter
from batching.ops.kernel_verifier import KernelVerifier
from batching.ops.kernels import REFERENCE_KERNELS
from batching.ops.matmul import reference as reference_matmuls
from batching.ops.matmul.base import ExpertWeights
from batching.ops.reference import expert_cache as reference
from batching.ops.reference.expert_cache import ALL_MISSES, HostRecords, example_cache
from batching.ops.reference.moe import Routes
from tests.support.devices import PaddingGPU
from tests.support.direct import relative_error
from tests.support.matrices import chooser, matrix, of_type

EXPERTS, LINES, TOP_K = 20, 3, 2


def random_records(lines=LINES):
    return torch.randint(1 << 31, (EXPERTS, lines, LINE_WORDS), dtype=torch.int32)


def random_steps(count, most_tokens):
    """Some end in padding, or are nothing else."""
    dice = random.Random(0)
    for _ in range(count):
        tokens = [dice.sample(range(EXPERTS), TOP_K) for _ in range(dice.randint(0, most_tokens))]
        yield torch.tensor([*tokens, [-1] * TOP_K], dtype=torch.int32)


def holds(table, pool, records, expert):
    start = int(table.starts[expert])
    return start >= 0 and pool[start : start + records.shape[1]].equal(records[expert])


def test_the_cache_is_an_lru_and_holds_each_steps_experts():
    records = random_records()
    table, pool = example_cache(records)
    lru, hits, misses = OrderedDict.fromkeys(range(EXPERTS // 4)), 0, 0
    for experts in random_steps(200, most_tokens=5):
        needed = sorted(set(experts.flatten().tolist()) - {-1})
        missing = [expert for expert in needed if expert not in lru]
        evicted = [expert for expert in lru if expert not in needed][: len(missing)]
        hits, misses = hits + len(needed) - len(missing), misses + len(missing)
        kept = sorted((set(needed) & set(lru)) | set(missing[: len(evicted)]))
        lru = OrderedDict.fromkeys([each for each in lru if each not in needed + evicted] + kept)

        reference.assign_experts(experts, table, 0, LINES, ALL_MISSES, False)
        reference.fetch_experts(HostRecords(records), table, pool)
        assert (table.cached_starts >= 0).nonzero()[:, 0].tolist() == sorted(lru)
        assert all(holds(table, pool, records, expert) for expert in [*needed, *lru])
    assert table.counts.tolist() == [hits, misses, 0] and hits and misses


def test_a_share_of_lone_misses_is_fetched_and_the_rest_get_no_place():
    table, _ = example_cache(random_records())
    for _ in range(ALL_MISSES):
        missing = (table.cached_starts < 0).nonzero()[:1].int()
        reference.assign_experts(missing, table, 0, LINES, ALL_MISSES // 4, False)
        assert (table.starts[missing] >= 0) == table.fetch_count
    assert table.counts.tolist() == [0, 64, 192]


def test_a_streaming_step_takes_all_experts_and_leaves_the_cache_alone():
    records = random_records()
    table, pool = example_cache(records)
    before = [tensor.clone() for tensor in (table.cached_starts, table.last_used, table.counts)]
    reference.assign_experts(torch.tensor([[-1, -1]]).int(), table, 0, LINES, ALL_MISSES, True)
    assert table.fetch_count == 0
    reference.assign_experts(torch.tensor([[7, 9]]).int(), table, 0, LINES, ALL_MISSES, True)
    reference.fetch_experts(HostRecords(records), table, pool)
    assert table.fetch_count == 15 and all(holds(table, pool, records, expert) for expert in range(EXPERTS))
    assert all(map(torch.equal, before, (table.cached_starts, table.last_used, table.counts)))


def test_the_kernels_equal_their_references(tuned_device):
    from batching.ops.triton import expert_cache as kernels

    lines = 70  # a chunk and a part of one
    host = HostRecords(tuned_device.pin(random_records(lines)))
    with tuned_device.torch:
        caches = {kernels: example_cache(host.lines), reference: example_cache(host.lines)}
        for step, experts in enumerate(random_steps(12, most_tokens=5)):
            for module, (table, pool) in caches.items():
                module.assign_experts(experts, table, 0, lines, 100 if step % 3 == 1 else ALL_MISSES, step % 6 == 5)
                module.fetch_experts(host, table, pool)
            (found, found_pool), (expected, expected_pool) = caches.values()
            assert all(map(torch.equal, found, expected)) and found_pool.equal(expected_pool)
    assert found.counts.all()


COUNT, INPUTS, WIDTH = 3, 96, 16


def shuffled(part):
    return replace(part, order=torch.randperm(part.inputs).int())


STACKS = {
    "16-bit": lambda: [[torch.randn(n * WIDTH, INPUTS).bfloat16() for n in sizes] for sizes in ([3], [1, 2])],
    "two types": lambda: [[of_type(name, COUNT * WIDTH, INPUTS, 0.3)] for name in ("MXFP4", "Q8_0")],
    "own runs and orders": lambda: [
        [shuffled(matrix(WIDTH, (5, 32, 32 * n, False), (4, 32, INPUTS - 32 * n, False))) for n in (1, 2, 2)],
        [matrix(WIDTH, (4, 32, INPUTS, False)), shuffled(matrix(2 * WIDTH, (4, 32, INPUTS, False)))],
    ],
    "half quantized": lambda: [[torch.randn(COUNT * WIDTH, INPUTS).half()], [of_type("Q8_0", COUNT * WIDTH, INPUTS)]],
}


def as_records(backend, device, projections, bias, dtype=torch.float16):
    """The matmul, its sections, and the records, which begin with another matmul's section."""
    writer = RecordWriter(COUNT)
    writer.add_section([[torch.ones(100)]] * COUNT)
    matmul = chooser([backend], device, dtype).build_experts(projections, COUNT, bias, writer)
    records = torch.zeros(COUNT, writer.lines, LINE_WORDS, dtype=torch.int32)
    writer.write(records, range(COUNT))
    return matmul, writer.take_sections(), records


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_matmuls_read_records_wherever_they_lie(backend, stack, tuned_device):
    with tuned_device.torch:
        projections, bias, x = STACKS[stack](), torch.randn(COUNT, 2 * WIDTH), torch.randn(1, INPUTS).half()
        routes = Routes(torch.tensor([[2, 1]]).int(), torch.ones(1, 2))
        expected = reference_matmuls.expert_matmul(ExpertWeights(projections, COUNT, bias))(x.float(), routes)
        matmul, _, records = as_records(backend, tuned_device, projections, bias)
        pool = torch.cat([torch.full((5, LINE_WORDS), -1).int(), records[2], records[1]])
        cached = CachedExperts(pool, torch.tensor([-1, 5 + records.shape[1], 5]).int())
        assert relative_error(matmul(x, routes, cached), expected) < 2e-3


CPU_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q8_0", "IQ4_XS", "MXFP4", "NVFP4", "AWQ", "NF4"]
CPU_MATRICES = {name: lambda outputs, name=name: of_type(name, outputs, 512, 0.1) for name in CPU_TYPES} | {
    "a short step": lambda outputs: matrix(outputs, (4, 32, 160, True)),
    "one group": lambda outputs: matrix(outputs, (8, 256, 256, False)),
    "16-bit": lambda outputs: torch.randn(outputs, 96).half(),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float16) for name in CPU_MATRICES), ("IQ4_XS", torch.bfloat16)], ids=str
)
def test_the_cpu_multiplies_by_records_in_the_gpus_layout(name, dtype, triton):
    torch.manual_seed(0)
    projections = [[CPU_MATRICES[name](COUNT * width)] for width in (144, 16)]
    bias = torch.randn(COUNT, 160)
    _, [section], records = as_records("triton", PaddingGPU(), projections, bias, dtype)
    experts = torch.tensor([[2, -1], [0, 2]]).int()
    for rows in 2, 4:
        x = torch.randn(rows, section.inputs)
        expected = reference_matmuls.expert_matmul(ExpertWeights(projections, COUNT, bias))(x, Routes(experts, experts))
        assert relative_error(RecordMatmul(records, section, bias)(x, experts), expected) < 1e-3


@pytest.mark.parametrize("name", ["IQ2_XS", "FP8"])
def test_the_cpu_leaves_other_layouts_to_the_gpu(name, triton):
    _, [section], _ = as_records("triton", PaddingGPU(), [[of_type(name, COUNT * WIDTH, 256)]], None)
    assert not can_read(section)


@pytest.mark.parametrize("works", [True, False])
def test_a_load_checks_the_fetch_without_a_second_cache(works):
    records = torch.randint(1, 99, (8, 3, LINE_WORDS), dtype=torch.int32)
    table, pool = example_cache(records)
    pool_lines = []

    def candidate(records, table, pool):
        pool_lines.append(len(pool))
        REFERENCE_KERNELS.fetch_experts(records, table if works else table._replace(starts=table.starts * 0), pool)

    verifier = KernelVerifier(dataclasses.replace(REFERENCE_KERNELS, fetch_experts=candidate))
    verifier.kernels.fetch_experts(HostRecords(records), table, pool)
    assert pool_lines == [2 * 3]
    assert list(verifier.failures) == ([] if works else ["fetch_experts"])
