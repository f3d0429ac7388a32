"""Measure every speed target, through HTTP with streaming on. Run it as `python -m benchmarks.targets`.

It starts a server for each group of rows. With a GPU, it writes the random models that FOLDER lacks, 70 GB in all.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import aiohttp

from batching.checkpoint.source import open_source
from batching.memory.costs import decoder_costs
from batching.memory.kernel_layouts import KernelLayout
from batching.memory.weight_inventory import take_inventory
from batching.memory.weights import weight_bytes
from batching.models import read_decoder_config
from batching.settings import Loading
from benchmarks import cpu, expert_offload, overhead
from benchmarks.load import Workload, connect

HERE = Path(__file__).parent
FOLDER = HERE.parent / "models/random"
WRITERS = {
    "8b-gptq": ["random_model.py"],
    "8b-exl2": ["random_model.py", "--format", "exl2"],
    "8b-q4_k_m.gguf": ["random_gguf.py", "--shape", "8b"],
    "27b-q4_k_m.gguf": ["random_gguf.py", "--shape", "27b"],
}
CLIENTS = 1, 8, 32, 256
MEAN_CONTEXT = 384
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
ENDLESS_JSON = {"type": "array", "items": {"type": "string", "maxLength": 60}, "minItems": 300}
CONSTRAINED = {"response_format": {"type": "json_schema", "json_schema": {"name": "words", "schema": ENDLESS_JSON}}}
# A random model cannot copy a file. This makes it repeat one token, with another as an occasional edit.
REPEATING = {"temperature": 20, "top_k": 2, "logit_bias": {"1000": 100, "1001": 40}}
NEVER_REPEATING = {"temperature": 2}
COPY_RATE = """from batching.report.machine import copy_bytes_per_s
from batching.runtime.device import GPU
print(copy_bytes_per_s(GPU(0)))"""
GPU_NAME = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"

Measure = Callable[[Workload], Awaitable[float]]


def clients(count: int) -> str:
    return f"{count} client{'s' * (count > 1)}"


def throughput(*fields: dict[str, object]) -> Measure:
    async def median(workload: Workload) -> float:
        return statistics.median(await workload.rates(fields))

    return median


@dataclass(frozen=True)
class Row:
    """A row is one measured figure beside its target."""

    value: float
    unit: str
    peer: str
    peer_value: float | None
    limit: float | None  # tokens a second, if reading weights and cache took all the time
    counts: dict[str, float]

    def __str__(self) -> str:
        ratio = f"{self.value / self.peer_value:.2f}× {self.peer} ({self.peer_value:.0f})" if self.peer_value else ""
        share, counts = f"{self.value / self.limit:.0%}" if self.limit else "", Counter(self.counts)
        drafted = counts["accepted"] + counts["rejected"]
        drafts = f"{counts['accepted'] / drafted:.0%} of {drafted:.0f}" if drafted else ""
        launches = " | ".join(f"{counts[name]:.0f}" for name in ("graph", "eager", "fallbacks"))
        return f"{self.value:.0f} {self.unit} | {ratio} | {share} | {launches} | {drafts}"


class Benchmark:
    """A Benchmark measures rows on the models in `folder`, served with `flags`. `sizes` are fields of Workload."""

    def __init__(
        self, session: aiohttp.ClientSession, folder: Path, flags: list, bytes_per_s: float, sizes: dict[str, int]
    ) -> None:
        self.rows: dict[str, Row] = {}
        self._session, self._folder, self._flags = session, folder, flags
        self._bytes_per_s, self._sizes = bytes_per_s, sizes

    @property
    def log_lines(self) -> list[str]:
        return self._log.read_text().splitlines()

    def workload(self, url: str, model: str | None) -> Workload:
        return Workload(self._session, url, model, **self._sizes)

    async def peer(self, url: str) -> Workload:
        url = url.rstrip("/").removesuffix("/v1")
        async with self._session.get(f"{url}/v1/models", raise_for_status=True) as response:
            return self.workload(url, (await response.json())["data"][0]["id"])

    @asynccontextmanager
    async def serving(self, name: str, *flags: str) -> AsyncIterator[None]:
        self._model = self._folder / name
        if not self._model.exists():
            script, *options = WRITERS[name]
            subprocess.run([sys.executable, HERE / script, self._model, *options], check=True)  # noqa: ASYNC221
        command = HERE.parent / "server.py", "--model", self._model, "--port", "0", "--speculation", "off", *flags
        with tempfile.NamedTemporaryFile() as log:
            self._log = Path(log.name)
            server = await asyncio.create_subprocess_exec(
                *(sys.executable, *command, *self._flags), stdout=subprocess.PIPE, stderr=log
            )
            try:
                ready = re.match(r"Ready at (\S+)", (await server.stdout.readline()).decode())
                if not ready:
                    raise RuntimeError(f"The server did not start:\n{self._log.read_text()}")
                self._ours = self.workload(ready[1], None)
                yield
            finally:
                if server.returncode is None:
                    server.kill()
                await server.wait()

    async def row(
        self,
        name: str,
        measure: Measure,
        against: str | Workload | None = None,
        load: tuple[int, int] | None = None,
        unit: str = "tok/s",
    ) -> Row:
        """`against` is an earlier row or the peer, and `load` is sequences and tokens of context."""
        before = await self._counts()
        value = await measure(self._ours)
        counts = await self._counts() - before
        counts["fallbacks"] = self._log.read_text().count("SLOW PATH")
        if isinstance(against, Workload):
            peer, peer_value = "the peer", await measure(against)
        else:
            peer, peer_value = f"“{against}”", self.rows[against].value if against in self.rows else None
        self.rows[name] = Row(value, unit, peer, peer_value, load and self._limit(*load), dict(counts))
        print(f"| {name} | {self.rows[name]} |", flush=True)
        return self.rows[name]

    async def _counts(self) -> Counter[str]:
        async with self._session.get(f"{self._ours.url}/metrics") as response:
            found = re.findall(
                r'^batching_(?:launches|drafted_tokens)_total{\w+="(\w+)"} (\S+)', await response.text(), re.M
            )
        return Counter({label: float(number) for label, number in found})

    def _limit(self, sequences: int, context: int) -> float:
        source = open_source(self._model)
        config = read_decoder_config(source.config)
        costs = decoder_costs(config, 2, context)
        # As they are stored, and without the embeddings, of which a step reads only a few rows.
        inventory = take_inventory(source, config, Loading())
        weights = weight_bytes(config, inventory, KernelLayout("torch", 2, on_gpu=True), embeddings_on_host=True)
        return sequences * self._bytes_per_s / (weights + sequences * (context * costs.cached_token + 2 * costs.state))


class Unmeasured:
    """Stands in for Benchmark where there is no GPU."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        print("| Work | Measured |\n|---|---|")

    def serving(self, *_: str) -> nullcontext[None]:
        return nullcontext()

    async def row(self, name: str, *_: object, **__: object) -> None:
        print(f"| {name} | unmeasured |")


async def gptq(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("8b-gptq"):
        for count in CLIENTS:
            await bench.row(clients(count), throughput(*[{}] * count), peer, (count, MEAN_CONTEXT))
        await bench.row("first token of 4,096", Workload.first_token_ms, peer, unit="ms")
        await bench.row("decoding after 256", lambda load: load.decode_rate(256), peer, (1, MEAN_CONTEXT))
        await bench.row("decoding after 16,000", lambda load: load.decode_rate(16000), "decoding after 256", (1, 16128))
        await bench.row("1 client, sampled", throughput(SAMPLED), "1 client")
        await bench.row("32 clients, sampled", throughput(*[SAMPLED] * 32), "32 clients")
        await bench.row("32 clients, one with a schema", throughput(CONSTRAINED, *[{}] * 31), "32 clients")
        await bench.row("repeating text", throughput(REPEATING))
        await bench.row("new text", throughput(NEVER_REPEATING))


async def gaps(bench: Benchmark, peer: Workload | None) -> None:
    async def warm(load: Workload) -> float:
        return [await load.longest_gap_ms() for _ in range(2)][-1]

    async with bench.serving("8b-gptq", "--stream-interval", "0"):
        await bench.row("longest gap beside 4,096, cold", Workload.longest_gap_ms, unit="ms")
        await bench.row("longest gap beside 4,096", warm, peer, unit="ms")


async def speculation(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("8b-gptq", "--speculation", "ngram"):
        await bench.row("repeating text, speculating", throughput(REPEATING), "repeating text")
        await bench.row("new text, speculating", throughput(NEVER_REPEATING), "new text")


async def cache_8bit(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("8b-gptq", "--cache-8bit"):
        await bench.row("8-bit cache, 32 clients", throughput(*[{}] * 32), "32 clients")
        await bench.row("8-bit cache, after 16,000", lambda load: load.decode_rate(16000), "decoding after 16,000")


async def deterministic(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("8b-gptq", "--deterministic"):
        for count in (1, 32):
            name = clients(count)
            await bench.row(f"deterministic, {name}", throughput(*[{}] * count), name, (count, MEAN_CONTEXT))


async def exl2(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("8b-exl2"):
        for count in (1, 32):
            name = clients(count)
            await bench.row(f"EXL2, {name}", throughput(*[{}] * count), name, (count, MEAN_CONTEXT))


async def gguf(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("8b-q4_k_m.gguf"):
        await bench.row("Q4_K_M, 1 client", throughput({}), "1 client", (1, MEAN_CONTEXT))


async def hybrid(bench: Benchmark, peer: Workload | None) -> None:
    async with bench.serving("27b-q4_k_m.gguf", "--memory-limit", "24", "--max-seq-len", "64000"):
        await bench.row("27B hybrid, after 60,000", lambda load: load.decode_rate(60000), None, (1, 60128))


GROUPS = {group.__name__: group for group in (gptq, gaps, speculation, cache_8bit, deterministic, exl2, gguf, hybrid)}
PARTS = "gpu", "experts", "cpu", "overhead"


def open_benchmark(session: aiohttp.ClientSession, arguments: argparse.Namespace) -> Benchmark:
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # In a process of its own, whose CUDA context then takes no memory from the servers.
    bytes_per_s = float(subprocess.check_output([sys.executable, "-c", COPY_RATE], cwd=HERE.parent))
    print(f"The GPU copies {bytes_per_s / 1e12:.2f} TB/s.\n")
    print(
        "| Work | Measured | Against | Of the limit | Graph replays | Eager launches | Fallbacks | Drafts kept |"
        f"\n{'|---' * 8}|"
    )
    sizes = {"rounds": arguments.rounds, "repeats": arguments.repeats}
    return Benchmark(session, arguments.folder, arguments.flags, bytes_per_s, sizes)


async def on_a_gpu(arguments: argparse.Namespace, groups: list[str], save: Callable[[str, dict], None]) -> None:
    gpu = subprocess.check_output([sys.executable, "-c", GPU_NAME], text=True).strip()  # noqa: ASYNC221
    print(f"\n## On a GPU: {gpu or 'there is none'}\n")
    async with connect() as session:
        bench = open_benchmark(session, arguments) if gpu else Unmeasured()
        peer = await bench.peer(arguments.peer) if gpu and arguments.peer else None
        for name in groups:
            await GROUPS[name](bench, peer)
            save(gpu, bench.rows)


async def measure(arguments: argparse.Namespace) -> None:
    saved = {}

    def save(machine: str, rows: dict) -> None:
        saved.update({name: asdict(row) | {"machine": machine} for name, row in rows.items()})
        if arguments.json:
            arguments.json.write_text(json.dumps(saved, indent=1) + "\n")

    chosen = [name for given in arguments.groups for name in (GROUPS if given == "gpu" else [given])]
    if on_gpu := [name for name in chosen if name in GROUPS]:
        await on_a_gpu(arguments, on_gpu, save)
    if "experts" in chosen:
        gpu = subprocess.check_output([sys.executable, "-c", GPU_NAME], text=True).strip()  # noqa: ASYNC221
        print(f"\n## Experts in host memory: {gpu or 'unmeasured, as there is no GPU'}\n")
        if gpu:
            await expert_offload.print_table(arguments.folder, arguments.llama_server)
    if "cpu" in chosen:
        print(f"\n## On a CPU: {cpu.MACHINE}\n")
        if arguments.llama_cpp:
            found = {}
            async for name, row in cpu.rows(arguments.llama_cpp, arguments.repeats, arguments.pause):
                print(f"| {name} | {row} |", flush=True)
                found[name] = row
                save(cpu.MACHINE, found)
        else:
            print("Unmeasured, as --llama-cpp does not name the peer.")
    if "overhead" in chosen:
        print(f"\n## The server itself\n\n{overhead.HEADING}")
        found = await overhead.rows()
        print(*(f"| {name} | {row} |" for name, row in found.items()), sep="\n")
        save(cpu.MACHINE, found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to each server on the GPU.")
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER)
    parser.add_argument("--groups", nargs="+", choices=[*PARTS, *GROUPS], default=PARTS, help="gpu is all on the GPU")
    parser.add_argument("--peer", help="URL of another server that runs FOLDER/8b-gptq on the same GPU")
    parser.add_argument("--llama-cpp", type=cpu.built_source, help=cpu.built_source.__doc__)
    parser.add_argument("--llama-server", type=Path, help="a CUDA build of it, as the peer of the experts' rows")
    parser.add_argument("--rounds", type=int, default=2, help="requests that each client of the GPU sends in turn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pause", type=float, default=1, help="seconds of rest before each turn on the CPU")
    parser.add_argument("--json", type=Path, help="file for the rows, from which chart.py draws")
    parsed, flags = parser.parse_known_args()
    parsed.flags = flags
    asyncio.run(measure(parsed))
