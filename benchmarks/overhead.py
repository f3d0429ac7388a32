"""What the server itself costs: its loop and HTTP on one core, around a runner that takes no time. Needs no GPU.

Run it as `python -m benchmarks.overhead`.
"""

import argparse
import asyncio
import os
import re
import resource
import sys
import tempfile
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import psutil

from batching.cli import server
from batching.memory.ledger import GPU_DEFAULTS
from batching.server import service
from batching.types.memory import Capacity, MemoryCosts
from batching.types.step import StepPlan, StepResult
from benchmarks.load import Workload, connect

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests/data/tiny-fp16"
WORDS = range(300, 383)  # in any byte-level vocabulary, tokens of whole characters
TARGET_TOKENS_PER_S = 50_000
HEADING = (
    "| Work | Tokens a second | Of the target | Tokens a CPU second | CPU time of a step | Of the first row's | Steps |"
    f"\n{'|---' * 7}|"
)


class InstantRunner:
    """An InstantRunner finishes every step at once, with tokens from a fixed cycle."""

    asynchronous, slot_bytes = True, (64,)

    def __init__(self, capacity: Capacity, launches: Counter[str]) -> None:
        self.capacity, self._launches = capacity, launches
        self._plans, self._words = deque(), cycle([(word,) for word in WORDS])

    def forward(self, plan: StepPlan) -> None:
        self._launches["graph"] += 1
        self._plans.append(plan)

    def collect(self) -> StepResult:
        return StepResult(
            tuple([next(self._words) if work.samples else () for work in self._plans.popleft().work]), {}, 1e-4
        )

    def save(self, kind: int, slots: list[int]) -> list[bytes]:
        return [bytes(64)] * len(slots)

    def sample(self, *_: object) -> None:
        """As the next two, it has nothing to do."""

    restore = close = sample


class InstantBackend:
    """An InstantBackend loads nothing, and starts InstantRunners."""

    name = label = "nothing"
    total_bytes, has_own_memory, defaults, others = 1 << 40, True, GPU_DEFAULTS, ()

    def __init__(self) -> None:
        self.launches = Counter()

    def open(self, model: object, room_bytes: int) -> SimpleNamespace:
        return SimpleNamespace(
            **dict.fromkeys(("load", "sleep", "wake", "drop_host_copy", "close"), self.enter_thread),
            weight_bytes=1,
            cache_root=b"",
            sleep_obstacle=None,
            has_host_copy=False,
            costs=MemoryCosts(cached_token=4, step_token=1, row=1),
            start=lambda capacity: InstantRunner(capacity, self.launches),
        )

    def free_bytes(self, grants: Counter[str]) -> int:
        return self.total_bytes - sum(grants.values())

    def enter_thread(self, *_: object, **__: object) -> None:
        """As the next one, it has nothing to do."""

    release_memory = enter_thread


def serve() -> None:
    """The real command, but for its backend."""
    service.open_service = lambda catalog, settings, owns_process: service.Service(
        catalog, InstantBackend(), settings, service.listen(settings), owns_process
    )
    server.main()


@dataclass(frozen=True)
class Row:
    """A row holds the server's rate and CPU time under one load."""

    tokens_per_s: float
    tokens_per_cpu_s: float
    step_ms: float
    steps: int
    usual_step_ms: float

    def __str__(self) -> str:
        rates = (
            f"{self.tokens_per_s:,.0f} | {self.tokens_per_s / TARGET_TOKENS_PER_S:.2f}× | {self.tokens_per_cpu_s:,.0f}"
        )
        return f"{rates} | {self.step_ms:.2f} ms | {self.step_ms / self.usual_step_ms:.2f}× | {self.steps}"


@dataclass(frozen=True)
class Served:
    """Served is a running server, with the load to put on it."""

    workload: Workload
    process: psutil.Process

    async def row(self, clients: int, rounds: int, reply_tokens: int) -> Row:
        async def client() -> None:
            for _ in range(rounds):
                await self.workload.stream(self.workload.tokens, reply_tokens)

        before = await self._spent()
        await asyncio.gather(*(client() for _ in range(clients)))
        wall_s, cpu_s, steps = (now - then for now, then in zip(await self._spent(), before, strict=True))
        tokens, cpu_s = clients * rounds * reply_tokens, max(cpu_s, 0.01)
        step_ms = 1000 * cpu_s / steps
        return Row(tokens / wall_s, tokens / cpu_s, step_ms, int(steps), step_ms)

    async def _spent(self) -> tuple[float, float, float]:
        async with self.workload.session.get(f"{self.workload.url}/metrics") as response:
            steps = re.findall(r'launches_total{\w+="graph"} (\S+)', await response.text())
        return asyncio.get_running_loop().time(), sum(self.process.cpu_times()[:2]), sum(map(float, steps))


@asynccontextmanager
async def serving(model: Path | str, cache_tokens: int, tokens: int) -> AsyncIterator[Served]:
    """With a cache that is full of other prompts."""
    flags = "--model", model, "--port", "0", "--cache-tokens", str(cache_tokens), "--speculation", "off"
    command = sys.executable, "-c", "from benchmarks.overhead import serve; serve()", *flags
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryFile("w+") as log:
        os.sched_setaffinity(0, cores[-1:])  # the server inherits it
        process = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdout=asyncio.subprocess.PIPE, stderr=log)
        try:
            os.sched_setaffinity(0, cores[:-1] or cores)
            ready = re.match(r"Ready at (\S+)", (await process.stdout.readline()).decode())
            if not ready:
                log.seek(0)
                raise RuntimeError(f"The server did not start:\n{log.read()}")
            async with connect() as session:
                workload = Workload(session, ready[1], None, WORDS[-1], tokens)
                filling = Served(replace(workload, tokens=7 * tokens), psutil.Process(process.pid))
                await filling.row(8, -(-cache_tokens // (8 * 7 * tokens)), 1)
                yield replace(filling, workload=workload)
        finally:
            os.sched_setaffinity(0, cores)
            if process.returncode is None:
                process.kill()
            await process.wait()


async def rows(model: Path | str = TINY, streams: int = 256, tokens: int = 256) -> dict[str, Row]:
    """The usual load is `streams` clients, with prompts and replies of `tokens`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cache_tokens, rounds = 8 * streams * tokens, 3
    async with serving(model, cache_tokens, tokens) as served:
        await served.row(streams, 1, tokens)  # opens the connections
        usual = await served.row(streams, rounds, tokens)
        found = {f"{streams} streams": usual}
        found["with long replies"] = await served.row(streams, 1, 4 * tokens)
        found["10× the clients, in a queue"] = await served.row(10 * streams, 1, tokens)
        await served.row(streams, 10 * rounds - 18, tokens)  # with those before, as many tokens as ten first rows
        found["after 10× the work"] = await served.row(streams, rounds, tokens)
    async with serving(model, 10 * cache_tokens, tokens) as served:
        await served.row(streams, 1, tokens)
        found["10× the cache"] = await served.row(streams, rounds, tokens)
    return {name: replace(row, usual_step_ms=usual.step_ms) for name, row in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TINY, help="whose tokenizer is used")
    measured = asyncio.run(rows(parser.parse_args().model))
    print(HEADING, *(f"| {name} | {row} |" for name, row in measured.items()), sep="\n")
