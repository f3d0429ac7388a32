"""The 35B-A3B under a 12 GiB limit, with its routed experts in host memory. It needs a GPU, and 38 GB in FOLDER.

python -m benchmarks.expert_offload [FOLDER] [--llama-server ~/llama.cpp/build/bin/llama-server]
"""

import argparse
import asyncio
import json
import math
import os
import re
import statistics
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from batching.checkpoint.source import open_source
from batching.memory.ledger import GPU_DEFAULTS
from batching.models import read_decoder_config
from benchmarks import cpu, random_gguf
from benchmarks.load import Workload, connect

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "models/random"
SHAPE = random_gguf.SHAPES["35b-a3b"]
ROUTINGS = {"skewed": random_gguf.TRAINED_SKEW, "uniform": 0}
LIMIT_GIB, CONTEXT, LONG_PROMPT = 12, 16384, 8192
NEVER_REPEATING = {"temperature": 2}  # a greedy random model repeats itself, and would always hit
HEADING = "| Work | Tokens a second | Hit rate | Limit | Of the limit | llama-server | Fallbacks |\n" + "|---" * 7 + "|"
RATES = """from batching.report.machine import bus_bytes_per_s, copy_bytes_per_s
from batching.runtime.device import GPU
print([copy_bytes_per_s(GPU(0)), bus_bytes_per_s(GPU(0))])"""


@dataclass(frozen=True)
class Rates:
    """Rates are what a GPU reads in a second, in bytes."""

    memory: float
    bus: float


@dataclass(frozen=True)
class Row:
    """A row is one client's speed beside its limit."""

    value: float
    hit_rate: float | None
    limit: float
    peer_value: float | None = None
    fallbacks: int = 0

    def __str__(self) -> str:
        hits = "" if self.hit_rate is None else f"{self.hit_rate:.0%}"
        ratio = f"{self.value / self.peer_value:.2f}× ({self.peer_value:.0f})" if self.peer_value else "unmeasured"
        share = f"{self.value / self.limit:.0%}"
        return f"{self.value:.0f} | {hits} | {self.limit:.0f} | {share} | {ratio} | {self.fallbacks}"


def written(path: Path, shape: random_gguf.Shape) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".partial")
        random_gguf.write(draft, shape)
        draft.rename(path)
    return path


def serving(session: aiohttp.ClientSession, file: Path, *flags: object) -> AbstractAsyncContextManager[cpu.Served]:
    command = sys.executable, ROOT / "server.py", "--model", file, "--speculation", "off"
    return cpu.serving(session, dict(os.environ), *command, *flags)


async def model_status(workload: Workload) -> dict:
    async with workload.session.ws_connect(f"{workload.url}/ws/status") as feed:
        return (await feed.receive_json())["models"][0]


async def expert_uses(workload: Workload) -> dict[str, float]:
    async with workload.session.get(f"{workload.url}/metrics") as response:
        found = re.findall(r'^batching_expert_uses_total{how="(\w+)".*} (\S+)', await response.text(), re.M)
    return {how: float(count) for how, count in found}


async def decode_rate(workload: Workload) -> float:
    """After a prompt of one token, so that the hit rate is that of decodes alone."""
    times = await workload.stream(1, workload.tokens, **NEVER_REPEATING)
    return (workload.tokens - 1) / (times[-1] - times[0])


async def median_decode_rate(workload: Workload) -> float:
    return statistics.median([await decode_rate(workload) for _ in range(workload.repeats)])


async def prefill_rate(workload: Workload) -> float:
    return statistics.median([LONG_PROMPT / (await workload.stream(LONG_PROMPT, 1))[0] for _ in range(3)])


async def decode_row(workload: Workload, file: Path, rates: Rates) -> Row:
    """The limit is the speed at which the misses on the bus and the weights in the GPU's memory take all the time."""
    await decode_rate(workload)  # fills the cache
    before = await expert_uses(workload)
    value = await median_decode_rate(workload)
    uses = {how: count - before[how] for how, count in (await expert_uses(workload)).items()}
    if not uses:
        raise RuntimeError("The model's experts are not in host memory.")
    hit_rate = uses["cached"] / sum(uses.values())

    status = await model_status(workload)
    block = next(each for each in read_decoder_config(open_source(file).config).blocks if hasattr(each, "top_k"))
    routed_bytes = status["experts"]["host_bytes"] * block.top_k / block.count
    token_s = (1 - hit_rate) * routed_bytes / rates.bus + (status["weight_bytes"] + routed_bytes) / rates.memory
    return Row(value, hit_rate, 1 / token_s)


async def prefill_row(workload: Workload, rates: Rates, resident_rate: float) -> Row:
    """The limit is the slower of the resident model and the bus, which carries the uncached experts in every step."""
    experts = (await model_status(workload))["experts"]
    bus_rate = GPU_DEFAULTS.step_tokens * rates.bus / (experts["host_bytes"] * (1 - experts["cached_share"]))
    return Row(await prefill_rate(workload), None, min(bus_rate, resident_rate))


async def resident_prefill_rate(session: aiohttp.ClientSession, file: Path) -> float:
    try:
        async with serving(
            session, file, "--device", "cuda:0", "--expert-cache", 1, "--max-seq-len", CONTEXT
        ) as served:
            return await prefill_rate(served.workload)
    except RuntimeError:
        print("The whole model does not load on this GPU, so only the bus sets the limit of prefill.", file=sys.stderr)
        return math.inf


def peer_flags(experts: dict) -> list[tuple[object, ...]]:
    """llama-server's two ways to use as much of the GPU for experts as we do."""
    resident_layers = SHAPE.layers * experts["cache_bytes"] // experts["host_bytes"]
    return [
        ("--n-cpu-moe", SHAPE.layers - resident_layers),
        ("--cpu-moe", "--moe-cache-mib", experts["cache_bytes"] >> 20),
    ]


async def best_of_peer(
    session: aiohttp.ClientSession, program: Path, file: Path, candidates: Sequence[tuple[object, ...]]
) -> tuple[float | None, float | None]:
    """Its best decode, and its best prefill."""
    decodes, prefills = [], []
    common = "-m", file, "-ngl", "all", "-c", CONTEXT, "-np", 1, "-b", 2048, "-ub", 2048, "--cache-ram", 0
    for flags in candidates:
        try:
            async with cpu.serving(session, dict(os.environ), program, *common, *flags) as served:
                workload = replace(served.workload, tokens=256)
                await decode_rate(workload)
                decodes.append(await median_decode_rate(workload))
                prefills.append(await prefill_rate(workload))
        except RuntimeError as error:  # an older build has no cache
            print(f"llama-server did not run with {flags}: {str(error)[-200:]}", file=sys.stderr)
    return max(decodes, default=None), max(prefills, default=None)


async def rows(folder: Path, llama_server: Path | None) -> AsyncIterator[tuple[str, Row]]:
    # In a process of its own, whose CUDA context then takes no memory from the servers.
    rates = Rates(*json.loads(subprocess.check_output([sys.executable, "-c", RATES], cwd=ROOT)))  # noqa: ASYNC221
    print(f"The GPU copies {rates.memory / 1e9:.0f} GB/s, and its bus carries {rates.bus / 1e9:.1f}.\n\n{HEADING}")
    flags = "--device", "cuda:0,cpu", "--memory-limit", LIMIT_GIB, "--max-seq-len", CONTEXT
    async with connect() as session:
        for routing, skew in ROUTINGS.items():
            file = written(folder / f"35b-a3b-{routing}.gguf", replace(SHAPE, skew=skew))
            resident_rate = await resident_prefill_rate(session, file)
            async with serving(session, file, *flags) as served:
                workload = replace(served.workload, tokens=256)
                own = {"decode": await decode_row(workload, file, rates)}
                own["a prompt of 8,192"] = await prefill_row(workload, rates, resident_rate)
                candidates = peer_flags((await model_status(workload))["experts"])
                fallbacks = served.log.read_text().count("SLOW PATH")
            peers = await best_of_peer(session, llama_server, file, candidates) if llama_server else (None, None)
            for (work, row), peer_value in zip(own.items(), peers, strict=True):
                yield f"35B-A3B in 12 GiB, {routing}, {work}", replace(row, peer_value=peer_value, fallbacks=fallbacks)


async def print_table(folder: Path, llama_server: Path | None) -> None:
    async for name, row in rows(folder, llama_server):
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER)
    parser.add_argument("--llama-server", type=Path, help="a CUDA build of it, as the peer")
    arguments = parser.parse_args()
    asyncio.run(print_table(arguments.folder, arguments.llama_server))
