"""The GPU report's parts that need random models of real shapes: the benchmarks' main rows, and a step's profile."""

import asyncio
import shutil
import uuid
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from batching.report.checks import CheckFailed, Checks, CheckSkipped, Setup
from benchmarks import expert_offload, targets
from benchmarks.load import Workload, connect

GPTQ, GGUF = "8b-gptq", "8b-q4_k_m.gguf"
EXPERTS = "35b-a3b-8-layers.gguf"
EXPERT_CACHE = 0.25
FILE_BYTES = 6 << 30  # of any, rounded up
MIXED_LAYERS = 6  # this many hold every mix of types that Q4_K_M has
SMALL = {"layers": 2, "hidden": 256, "feed_forward": 512, "kv_heads": 1, "vocabulary": 1024}
SMALL_WORKLOAD = {"highest_token": 1023, "tokens": 8, "long_prompt": 256}


def prepare(setup: Setup) -> Checks:
    return {name: partial(compile_kernels, setup, name) for name in (GPTQ, GGUF, EXPERTS)}


def gptq_speed(setup: Setup) -> Checks:
    rows = Rows(setup, GPTQ, setup.peer)
    listed = {targets.clients(count): partial(rows.throughput, count) for count in targets.CLIENTS}
    most = listed.popitem()  # it takes the longest, so it goes last
    return dict([*listed.items(), ("first token", rows.first_token), most])


def gguf_speed(setup: Setup) -> Checks:
    return {"1 client": partial(Rows(setup, GGUF, None).throughput, 1)}


def experts_speed(setup: Setup) -> Checks:
    return {"1 client": lambda: asyncio.run(decode_with_host_experts(setup))}


async def decode_with_host_experts(setup: Setup) -> str:
    from batching.report.machine import bus_bytes_per_s

    file = written(setup, EXPERTS)
    rates = expert_offload.Rates(setup.facts.bytes_per_s, bus_bytes_per_s(setup.device))
    device = "cpu" if setup.is_rehearsal else f"{setup.facts.device},cpu"
    flags = "--device", device, "--registry", setup.scratch / "registry.json", "--expert-cache", EXPERT_CACHE
    flags += "--cache-tokens", 1024, "--max-input-len", 64, "--max-batch-size", 1, "--embeddings", "host"
    async with connect() as session, expert_offload.serving(session, file, *flags) as served:
        workload = replace(served.workload, repeats=1, **SMALL_WORKLOAD if setup.is_rehearsal else {})
        if setup.is_rehearsal:
            return f"{await expert_offload.decode_rate(workload):,.0f} tok/s; a CPU has no expert cache"
        row = await expert_offload.decode_row(workload, file, rates)
        log_lines = served.log.read_text().splitlines()
    text = f"{row.value:,.0f} tok/s with {row.hit_rate:.0%} hits, {row.value / row.limit:.0%} of the limit"
    text += f" on a bus of {rates.bus / 1e9:.1f} GB/s"
    text = "\n".join([text, *(line for line in log_lines if "SLOW PATH" in line or "missing expert" in line)])
    if "SLOW PATH" in text:
        raise CheckFailed(text)
    return text


def gptq_profile(setup: Setup) -> Checks:
    return profiles(setup, GPTQ, (1, 32))


def gguf_profile(setup: Setup) -> Checks:
    return profiles(setup, GGUF, (1,))


def profiles(setup: Setup, name: str, batches: tuple[int, ...]) -> Checks:
    from benchmarks.step_profile import StepProfiler

    context = 16 if setup.is_rehearsal else targets.MEAN_CONTEXT
    profiler = StepProfiler(setup, partial(written, setup, name), context, max(batches))
    return {f"a decode step of {count}": partial(profiler.profile, count) for count in batches}


def written(setup: Setup, name: str) -> Path:
    """The model's path. The real ones are kept, for the next report and for a peer to serve."""
    path = (setup.scratch if setup.is_rehearsal else targets.FOLDER) / name
    if path.exists():
        return path
    from benchmarks import random_gguf, random_model

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{name}.partial")  # this process may be ended at any moment
    if not setup.is_rehearsal and shutil.disk_usage(path.parent).free < FILE_BYTES:
        raise CheckSkipped(f"{path.parent} has no room for a model of {FILE_BYTES >> 30} GiB")
    sizes = SMALL if setup.is_rehearsal else {}
    if name == GPTQ:
        random_model.write(draft, random_model.Shape(**sizes), "gptq")
    elif name == EXPERTS:
        shape = replace(expert_offload.SHAPE, layers=8, skew=random_gguf.TRAINED_SKEW)
        small = sizes | {"layers": 4, "feed_forward": 256, "heads": 2, "value_heads": 16, "experts": 8}
        random_gguf.write(draft, replace(shape, **small) if sizes else shape)
    else:
        shape = random_gguf.SHAPES["8b"]
        random_gguf.write(draft, replace(shape, **sizes, heads=2) if sizes else shape)
    return draft.rename(path)


def compile_kernels(setup: Setup, name: str) -> str:
    """While other parts compile too, so that the parts that are timed find all on disk."""
    from batching.report.direct import DirectModel

    path = written(setup, name)
    if setup.device.is_gpu:
        setup.device.release_memory()
        # Every launch shape is compiled only where there is a folder for the choice, which is then thrown away.
        setup.device.cache_folder = setup.scratch / uuid.uuid4().hex
    sizes = {"max_seq_len": 256, "cache_tokens": 256, "max_input_len": 64, "max_batch_size": 1}
    DirectModel(path, setup.device, layers=MIXED_LAYERS, eager=True, expert_cache=EXPERT_CACHE, **sizes).close()
    return "it is written, and its first layers load with no fallback"


class Rows:
    """Rows measures on one server, which the first row starts and which ends with the part's process."""

    def __init__(self, setup: Setup, name: str, peer_url: str | None) -> None:
        self._setup, self._name, self._peer_url = setup, name, peer_url
        self._loop, self._stack = asyncio.Runner(), AsyncExitStack()
        self._bench: targets.Benchmark | None = None
        self._failure: Exception | None = None

    def throughput(self, count: int) -> str:
        context = 3 * SMALL_WORKLOAD["tokens"] // 2 if self._setup.is_rehearsal else targets.MEAN_CONTEXT
        return self._loop.run(self._row(targets.throughput(*[{}] * count), (count, context), "tok/s"))

    def first_token(self) -> str:
        return self._loop.run(self._row(Workload.first_token_ms, None, "ms"))

    async def _started(self) -> targets.Benchmark:
        if self._failure:
            raise CheckSkipped("the server did not start")
        if self._bench is None:
            setup = self._setup
            sizes = {"rounds": 1, "repeats": 1} | (SMALL_WORKLOAD if setup.is_rehearsal else {})
            flags = ["--device", setup.facts.device, "--registry", setup.scratch / "registry.json"]
            session = await self._stack.enter_async_context(connect())
            try:
                bench = targets.Benchmark(
                    session, written(setup, self._name).parent, flags, setup.facts.bytes_per_s, sizes
                )
                await self._stack.enter_async_context(bench.serving(self._name))
            except Exception as error:
                self._failure = error
                raise
            self._bench = bench
        return self._bench

    async def _row(self, measure: targets.Measure, load: tuple[int, int] | None, unit: str) -> str:
        bench = await self._started()
        try:
            row = await bench.row("ours", measure, None, load, unit)
        except Exception as error:
            raise CheckFailed("\n".join([f"{type(error).__name__}: {error}", *bench.log_lines[-20:]])) from None
        text = f"{row.value:,.0f} {unit}"
        if row.limit:
            text += f", {row.value / row.limit:.0%} of the bandwidth limit"
        text += f", {row.counts.get('graph', 0):.0f} graph replays, {row.counts.get('eager', 0):.0f} eager launches"
        if row.counts["fallbacks"]:
            raise CheckFailed("\n".join([text, *(line for line in bench.log_lines if "SLOW PATH" in line)]))
        if self._peer_url:
            try:
                peer_value = await measure(await bench.peer(self._peer_url))
            except Exception as error:
                # Only its type, since its text may quote the peer's address and replies.
                raise CheckSkipped(f"{text}; the peer could not be measured ({type(error).__name__})") from None
            text += f"; {row.value / peer_value:.2f}× the peer's {peer_value:,.0f}"
        return text
