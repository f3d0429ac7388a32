"""What a draft model gains on a CPU, beside llama-server with the same pair, and what a head's step costs on a GPU.

python -m benchmarks.speculation cpu ~/llama.cpp [--rows code prose clients]
python -m benchmarks.speculation step [FILE.gguf]
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

from batching.memory.ledger import Ledger, size_cache
from batching.registry.describe import describe_model
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device, open_device
from batching.scheduling.scheduler import Scheduler
from batching.scheduling.sequence import SequenceState
from batching.scheduling.speculative.policy import Draft, Drafts, SpeculativeDecodingPolicy
from batching.settings import ModelSettings, Sampling
from batching.types.backend import Model, Runner, T
from batching.types.memory import Capacity
from batching.types.model import ModelInfo
from batching.types.request import Request
from batching.types.step import MODEL_DRAFT
from benchmarks import cpu, random_gguf
from benchmarks.load import Workload, connect

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, SLOTS = 512, 8
CODE = (
    "Write a Python class for a binary search tree, with methods to insert, find and delete.",
    "Write a Python function that merges two sorted lists, and unit tests for it. Reply with code only.",
    "Write a C program that reads a file and counts its lines, words and characters.",
)
SUBJECTS = "a lighthouse keeper", "a lost dog", "two rival bakers", "a night train", "an old map", "a flood"
SUBJECTS += "a clockmaker", "the first snow"
PROSE = tuple(f"Write a long story about {subject}." for subject in SUBJECTS)
HEADING = f"| Work | Drafting | Plain | llama-server with the pair | Draft tokens accepted |\n{'|---' * 5}|"

STEP_TARGET = 1.25
WARM_STEPS = 5  # in which graphs are captured
STEP_DRAFT_TOKENS = 3
RANDOM_27B = Path(__file__).parents[1] / "models/random/27b-q4_k_m-mtp.gguf"


@dataclass(frozen=True)
class Work:
    """A Work is a row of the CPU's table, with the ratios to the other two servers that it should reach."""

    title: str
    prompts: tuple[str, ...]
    temperature: float
    clients: int
    targets: dict[str, float]


WORK = {
    "code": Work("code, 1 client", CODE, 0, 1, {"plain": 1.4, "peer": 1.15}),
    "prose": Work("prose at temperature 0.8, 1 client", PROSE, 0.8, 1, {"plain": 0.97}),
    "clients": Work("prose at temperature 0.8, 8 clients", PROSE, 0.8, 8, {"plain": 0.97}),
}


@dataclass(frozen=True)
class Reply:
    """A Reply is when a stream's first and last chunk came, with its usage."""

    first_s: float
    last_s: float
    usage: dict


async def chat(workload: Workload, prompt: str, tokens: int, temperature: float, seed: int) -> Reply:
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "seed": seed}
    request |= {"temperature": temperature, "top_k": 0, "top_p": 1, "min_p": 0}  # the servers' defaults differ
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    times, chunk = [], {}
    async with workload.session.post(f"{workload.url}/v1/chat/completions", json=request) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if any(choice["delta"].get("content") for choice in chunk["choices"]):
                    times.append(time.perf_counter())
    return Reply(times[0], times[-1], chunk["usage"])


async def turn(workload: Workload, work: Work, number: int, tokens: int) -> list[Reply]:
    """Each turn of a row has other prompts and seeds, which are the same for all servers."""
    places = range(number * work.clients, (number + 1) * work.clients)
    asked = [
        chat(workload, work.prompts[place % len(work.prompts)], tokens, work.temperature, place) for place in places
    ]
    return await asyncio.gather(*asked)


def rate(turns: list[list[Reply]]) -> float:
    """Each turn counts from its first token to its last."""
    tokens = sum(reply.usage["completion_tokens"] - 1 for replies in turns for reply in replies)
    spans_s = [max(each.last_s for each in replies) - min(each.first_s for each in replies) for replies in turns]
    return tokens / sum(spans_s)


def row(work: Work, turns: dict[str, list[list[Reply]]]) -> str:
    ours = rate(turns["drafting"])
    cells = [work.title, f"{ours:.1f} tok/s"]
    for name in ("plain", "peer"):
        theirs, target = rate(turns[name]), work.targets.get(name)
        verdict = f" ({target}, {'met' if ours >= target * theirs else '**missed**'})" if target else ""
        cells.append(f"{theirs:.1f}: {ours / theirs:.2f}×{verdict}")
    details = [reply.usage["completion_tokens_details"] for replies in turns["drafting"] for reply in replies]
    accepted, rejected = (
        sum(each[f"{fate}_prediction_tokens"] for each in details) for fate in ("accepted", "rejected")
    )
    return f"| {' | '.join(cells)} | {accepted} of {accepted + rejected} |"


async def cpu_rows(arguments: argparse.Namespace) -> AsyncIterator[str]:
    """The servers take turns, so that a machine whose speed drifts treats them alike."""
    target, draft = arguments.files or (cpu.gguf_file(arguments.llama_cpp, name, "Q8_0") for name in (TARGET, DRAFT))
    ours = sys.executable, Path(__file__).parents[1] / "server.py", "--device", "cpu", "--model", target
    ours += "--max-seq-len", CONTEXT, "--cache-tokens", SLOTS * CONTEXT
    peer = arguments.llama_server or arguments.llama_cpp / "build/bin/llama-server", "-m", target, "-t", cpu.THREADS
    peer += "-np", SLOTS, "-c", SLOTS * CONTEXT, "--cache-ram", 0, "--spec-type", "draft-simple", "-md", draft
    commands = {"drafting": (*ours, "--draft-model", draft), "plain": (*ours, "--speculation", "off"), "peer": peer}
    environment = os.environ | {"OMP_NUM_THREADS": str(cpu.THREADS)}
    async with connect() as session, AsyncExitStack() as stack:
        workloads = {}
        for name, command in commands.items():
            workloads[name] = (await stack.enter_async_context(cpu.serving(session, environment, *command))).workload
            await chat(workloads[name], "Count to ten.", 16, 0, 0)
        for work in map(WORK.get, arguments.rows):
            turns: dict[str, list[list[Reply]]] = {name: [] for name in workloads}
            for number in range(arguments.repeats):
                for name, workload in workloads.items():
                    turns[name].append(await turn(workload, work, number, arguments.tokens))
            yield row(work, turns)


async def print_cpu_table(arguments: argparse.Namespace) -> None:
    print(f"On {cpu.MACHINE}. Each ratio is that of drafting to the column's own speed.\n\n{HEADING}")
    async for line in cpu_rows(arguments):
        print(line, flush=True)


def step_s(runner: Runner, request: Request, draft_tokens: int) -> float:
    """The median time from one result to the next, with the engine's two steps in flight where it can have them."""

    def fixed_drafts(_: object, running: list[SequenceState], admissible: int) -> Drafts:
        drafts = {}
        for sequence in running:
            newest = sequence.planned_tokens
            if draft_tokens and len(request.prompt) <= newest < sequence.limit_tokens - draft_tokens - 1:
                drafts[sequence] = Draft((MODEL_DRAFT,) * draft_tokens, range(newest, newest + 1))
        return drafts

    scheduler = Scheduler(runner.capacity, random.randbytes(8))
    scheduler.add_request(request)
    in_flight, times = 0, []
    with mock.patch.multiple(SpeculativeDecodingPolicy, propose=fixed_drafts, observe_draft=mock.DEFAULT):
        while not scheduler.idle:
            while in_flight < 1 + runner.asynchronous and (plan := scheduler.schedule()):
                runner.forward(plan)
                runner.sample(plan)
                in_flight += 1
            if len(scheduler.update_from_output(runner.collect())) == 1 + draft_tokens:
                times.append(time.perf_counter())
            in_flight -= 1
    return statistics.median(later - earlier for earlier, later in pairwise(times[WARM_STEPS:]))


class InlineLoad:
    """An InlineLoad lets a load do its work on the calling thread."""

    def on_device(self, job: Callable[[], T]) -> T:
        return job()

    def report(self, stage: str, done: int, total: int) -> None:
        pass


def load(path: Path, device: Device, **settings: object) -> tuple[ModelInfo, Model, Capacity]:
    backend = TorchBackend(device)
    backend.enter_thread()
    info = describe_model(path.name, path, 0, ModelSettings(**settings))
    model = backend.open(info, backend.free_bytes({}))
    model.load(InlineLoad())
    return info, model, size_cache(info, model.costs, backend.defaults, Ledger(backend.name, backend.free_bytes({})))


def print_step_row(arguments: argparse.Namespace) -> None:
    """Random weights would reject every draft. A bias on one token has all accepted, which is the dearest case."""
    device = open_device(arguments.device)
    if arguments.file == RANDOM_27B and not RANDOM_27B.exists():
        if not device.is_gpu:
            sys.exit("There is no GPU. On a CPU, name a file with an MTP head.")
        RANDOM_27B.parent.mkdir(parents=True, exist_ok=True)
        random_gguf.write(RANDOM_27B, random_gguf.SHAPES["27b"])
    info, model, capacity = load(arguments.file, device, max_seq_len=1024, cache_tokens=1024, max_batch_size=4)
    prompt = tuple(random.choices(range(info.vocab_size), k=arguments.prompt_tokens))
    times_ms = []
    for draft_tokens in (0, STEP_DRAFT_TOKENS):
        runner = model.start(replace(capacity, speculates=bool(draft_tokens)))
        if draft_tokens and runner.capacity.draft_model != "head":
            sys.exit(f"{arguments.file} has no draft head, or none that fits.")
        tokens = arguments.steps * (1 + draft_tokens)
        request = Request(info, prompt, Sampling(temperature=0, logit_bias={70: 100}), 0, tokens, frozenset())
        times_ms.append(1000 * step_s(runner, request, draft_tokens))
        runner.close()
    plain_ms, drafting_ms = times_ms
    ratio = drafting_ms / plain_ms
    verdict = f"at most {STEP_TARGET}, {'met' if ratio <= STEP_TARGET else '**missed**'}" if device.is_gpu else "none"
    print(
        f"On {device.name}.\n\n| Plain step | With {STEP_DRAFT_TOKENS} draft tokens | Ratio | Target |\n{'|---' * 4}|"
    )
    print(f"| {plain_ms:.1f} ms | {drafting_ms:.1f} ms | {ratio:.2f}× | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tables = parser.add_subparsers(dest="table", required=True)
    on_cpu = tables.add_parser("cpu", help="SmolLM2-1.7B with the 135M as its draft model")
    on_cpu.add_argument("llama_cpp", nargs="?", type=cpu.built_source, help=cpu.built_source.__doc__)
    on_cpu.add_argument("--llama-server", type=Path, help="in place of the one that is built there")
    on_cpu.add_argument("--files", nargs=2, type=Path, metavar="GGUF", help="another model, and its draft model")
    on_cpu.add_argument("--rows", nargs="+", choices=WORK, default=list(WORK))
    on_cpu.add_argument("--repeats", type=int, default=3)
    on_cpu.add_argument("--tokens", type=int, default=128, help="in each reply")
    step = tables.add_parser("step", help="a step that drafts and verifies, against a plain one")
    step.add_argument("file", nargs="?", type=Path, default=RANDOM_27B, help="by default a random 27B hybrid, 17 GB")
    step.add_argument("--device")
    step.add_argument("--steps", type=int, default=40)
    step.add_argument("--prompt-tokens", type=int, default=256)
    arguments = parser.parse_args()
    if arguments.table == "step":
        print_step_row(arguments)
    elif arguments.llama_cpp or (arguments.llama_server and arguments.files):
        asyncio.run(print_cpu_table(arguments))
    else:
        parser.error("name llama.cpp's folder, or give both --llama-server and --files")


if __name__ == "__main__":
    main()
