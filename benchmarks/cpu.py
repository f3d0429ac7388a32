"""The rows of benchmarks.targets on a CPU: a real model beside llama-server, which takes turns with ours."""

import argparse
import asyncio
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
from huggingface_hub import snapshot_download

from batching.checkpoint.source import open_source
from batching.memory.costs import decoder_costs
from batching.models import read_decoder_config
from benchmarks.load import Workload, connect

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {1: 0.9, 8: 1.25, 32: 1.25}  # times llama-server at 8 bits, by clients
TOKENS = 128  # in each prompt, and in each reply
THREADS = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
_PROCESSOR = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
MACHINE = f"{THREADS} cores of {_PROCESSOR[1] if _PROCESSOR else 'a CPU'}"
HEADING = (
    "| Work | Tokens a second | llama-server | Ratio | Target | Of the limit | Replays | Eager launches | Fallbacks "
    f"| Other load |\n{'|---' * 10}|"
)
READ_RATE = """import timeit, torch
x = torch.ones(1 << 28)
print(x.nbytes / min(timeit.repeat(x.sum, number=1)))"""


@dataclass(frozen=True)
class Row:
    """A row holds our rates and the peer's for one file and number of clients."""

    rates: list[float]
    peer_rates: list[float]
    target: float | None
    limit: float  # tokens a second, if reading weights and cache took all the time
    counts: dict[str, int]
    other_load: float  # the share of the machine that went to other programs in our turns
    peer: str = "llama-server"

    def __str__(self) -> str:
        both = (self.rates, self.peer_rates)
        ours, theirs = map(statistics.median, both)
        rates = (f"{statistics.median(each):.0f} ({min(each):.0f} to {max(each):.0f})" for each in both)
        verdict = f"{self.target}×, {'met' if ours >= self.target * theirs else '**missed**'}" if self.target else ""
        counts = (str(self.counts.get(name, 0)) for name in ("graph", "eager", "fallbacks"))
        share, other = f"{ours / self.limit:.0%}", f"{self.other_load:.0%}"
        return " | ".join((*rates, f"{ours / theirs:.2f}×", verdict, share, *counts, other))


def built_source(given: str) -> Path:
    """llama.cpp's source, with llama-server and llama-quantize in build/bin. The GGUF files are written there."""
    for name in ("convert_hf_to_gguf.py", "build/bin/llama-server", "build/bin/llama-quantize"):
        if not Path(given, name).exists():
            raise argparse.ArgumentTypeError(f"{given} has no {name}; docs/benchmarks.md says how to build it")
    return Path(given)


def gguf_file(llama_cpp: Path, model: str, mix: str) -> Path:
    name = model.partition("/")[2]
    plain, packed = llama_cpp / f"{name}-F16.gguf", llama_cpp / f"{name}-{mix}.gguf"
    if not packed.exists():
        folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
        convert = sys.executable, llama_cpp / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", plain
        subprocess.run(convert, check=True, stdout=sys.stderr)
        subprocess.run([llama_cpp / "build/bin/llama-quantize", plain, packed, mix], check=True, stdout=sys.stderr)
        plain.unlink()
    return packed


def step_bytes(file: Path, clients: int) -> int:
    source, context = open_source(file), 3 * TOKENS // 2
    return (
        source.weight_bytes
        + clients * context * decoder_costs(read_decoder_config(source.config), 4, context).cached_token
    )


@dataclass(frozen=True)
class Served:
    """Served is a running server, ours or the peer, with the load to put on it."""

    workload: Workload
    process: psutil.Process
    log: Path

    async def turn(self, clients: int) -> tuple[float, float]:
        """Tokens a second, and the share of the machine that neither this server nor its clients had."""

        def spent_s() -> tuple[float, float]:
            machine, own_s = psutil.cpu_times(), sum(self.process.cpu_times()[:2]) + time.process_time()
            return sum(machine) - machine.idle - machine.iowait - own_s, sum(machine)

        before = spent_s()
        rate = await self.workload.tokens_per_s([{}] * clients, 1)
        others_s, all_s = (now - then for now, then in zip(spent_s(), before, strict=True))
        return rate, max(0, others_s) / all_s

    async def launches(self) -> Counter[str]:
        async with self.workload.session.get(f"{self.workload.url}/metrics") as response:
            found = re.findall(r'^batching_launches_total{\w+="(\w+)"} (\S+)', await response.text(), re.M)
        return Counter({how: int(float(number)) for how, number in found})


@asynccontextmanager
async def serving(session: aiohttp.ClientSession, environment: dict, *command: object) -> AsyncIterator[Served]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workload = Workload(session, f"http://127.0.0.1:{port}", None, tokens=TOKENS)
    with tempfile.NamedTemporaryFile() as log:
        server = await asyncio.create_subprocess_exec(
            *map(str, command), "--port", str(port), stdout=log, stderr=log, env=environment
        )
        try:
            while True:
                if server.returncode is not None:
                    raise RuntimeError(f"A server did not start:\n{log.seek(0) or log.read().decode()}")
                with suppress(aiohttp.ClientConnectionError):
                    if (await session.get(f"{workload.url}/health")).ok:
                        break
                await asyncio.sleep(0.1)
            yield Served(workload, psutil.Process(server.pid), Path(log.name))
        finally:
            if server.returncode is None:
                server.kill()
            await server.wait()


async def rows(llama_cpp: Path, repeats: int, pause_s: float) -> AsyncIterator[tuple[str, Row]]:
    """The servers take turns, so that a machine whose speed drifts treats them alike."""
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    bytes_per_s = float(subprocess.check_output([sys.executable, "-c", READ_RATE], env=environment))  # noqa: ASYNC221
    print(f"It reads {bytes_per_s / 1e9:.1f} GB/s.\n\n{HEADING}")
    ours = sys.executable, Path(__file__).parents[1] / "server.py", "--device", "cpu", "--speculation", "off", "--model"
    peer = llama_cpp / "build/bin/llama-server", "-t", THREADS, "-np", 32, "-c", 16384, "--cache-ram", 0, "-m"
    for bits in (8, 4):
        file = gguf_file(llama_cpp, MODEL, f"Q{bits}_0")
        commands = {
            f"--load-in-{bits}bit": (*ours, MODEL, f"--load-in-{bits}bit"),
            "peer": (*peer, file),
            f"Q{bits}_0": (*ours, file),
        }
        async with connect() as session, AsyncExitStack() as stack:
            servers = {
                name: await stack.enter_async_context(serving(session, environment, *command))
                for name, command in commands.items()
            }
            for each in servers.values():
                await asyncio.gather(*(each.workload.stream(16, 8) for _ in range(8)))
            for count, target in TARGETS.items():
                turns: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
                before = {name: await each.launches() for name, each in servers.items()}
                for name in list(servers) * repeats:
                    await asyncio.sleep(pause_s)
                    turns[name].append(await servers[name].turn(count))
                peer_rates, limit = (
                    [rate for rate, _ in turns.pop("peer")],
                    count * bytes_per_s / step_bytes(file, count),
                )
                for name, own in turns.items():
                    counts = await servers[name].launches() - before[name]
                    counts["fallbacks"] = servers[name].log.read_text().count("SLOW PATH")
                    rates, loads = map(list, zip(*own, strict=True))
                    row = Row(
                        rates, peer_rates, target if bits == 8 else None, limit, dict(counts), statistics.median(loads)
                    )
                    yield f"{name}, {count} client{'s' * (count > 1)}", row
