"""Start a server on the tiny reciting models, and send it a seeded mix of good, bad and abandoned requests.

Models swap, sleep and unload meanwhile, one tenant misbehaves, and the server has a cap on memory and open files.
The exit status is 1 unless each request ends in its recorded answer or the
error that is due, every page comes back after each round, memory stays flat, and SIGTERM ends the server with 0.
"""

import argparse
import asyncio
import hashlib
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil

if __package__:
    from benchmarks.misbehaving import Misbehaving
else:
    from misbehaving import Misbehaving

Json = dict[str, Any]

ROOT = Path(__file__).parents[1]
MODELS = ROOT / "tests" / "data"
NAMES = {"tiny-fp16": 6, "tiny-gptq": 3, "tiny-exl2-high": 1}  # and how often each is asked for
ANSWERS: dict[str, str] = json.loads((MODELS / "answers.json").read_bytes())
COUNT, THINK, OSLO = "Count to twelve.", "Think, then add 2 and 3.", "What is the weather in Oslo?"
PLAIN = [question for question, answer in ANSWERS.items() if "<" not in answer]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
# So small that requests queue and are preempted, models swap, and every cache is full early on.
FLAGS = (
    "--port 0 --cache-tokens 384 --max-batch-size 8 --max-input-len 64 --max-loaded-models 2 --swap-wait 0.5 "
    "--prompt-cache-memory 0.002 --cache-dir-size 0.004 --stream-interval 0.01 --swap-grace 0.2"
)
TENANTS = {"admin": 1, "ann": 5, "bob": 2}  # each name is also its key
CHAT = "/v1/chat/completions"
MISBEHAVING_TENANT = "eve"
MOST_GROWTH_MIB = 32
PATIENCE_S = 300


@dataclass(frozen=True)
class Case:
    """A case is one request that the soak sends many times."""

    kind: str
    route: str
    body: Json | bytes
    expected: str | None  # each choice's text, or a part of the error; None for a reply that nobody recorded
    status: int = 200
    leaves_after_s: float | None = None


def draw(dice: random.Random, model: str) -> Case:
    question = dice.choice(PLAIN)
    answer, common = ANSWERS[question], {"model": model, "stream": dice.random() < 0.5, "temperature": 0}

    def chat(text: str = question, **fields: object) -> Json:
        return {**common, "messages": [{"role": "user", "content": text}], **fields}

    noise = {**common, "prompt": dice.choices(range(3, 384), k=dice.randint(1, 120)), "ignore_eos": True}
    sampled = {"temperature": 1, "top_p": 0.9, "seed": dice.getrandbits(32), "typical_p": dice.choice([1, 0.5])}
    schema = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"const": "yes"}}}
    bad = [
        (b'{"model": ', "not valid JSON", 400),
        (chat(temperature=-1), "temperature", 400),
        (chat(messages=[]), "messages", 400),
        (chat(logit_bias={"384": 1}), "logit_bias", 400),
        (chat("many words " * 400), "maximum context length", 400),
        (chat(model="missing"), "missing", 404),
        (chat(model="damaged"), "model.safetensors", 500),
    ]
    weighted = [
        (20, Case("chat", CHAT, chat(), answer)),
        (8, Case("background", CHAT, chat(service_tier="flex"), answer)),
        (4, Case("choices", CHAT, chat(n=2, logprobs=True), answer)),
        (4, Case("stop", CHAT, chat(COUNT, stop=", four"), "one, two, three")),
        (4, Case("thinking", CHAT, chat(THINK), "The sum is 5.")),
        (4, Case("tool", CHAT, chat(OSLO, tools=TOOLS), '{"city": "Oslo"}')),
        (4, Case("schema", CHAT, chat(THINK, response_format=schema), '"yes"')),
        (7, Case("anthropic", "/v1/messages", chat(max_tokens=100), answer)),
        (7, Case("ollama", "/api/chat", chat(options={"temperature": 0}), answer)),
        (7, Case("responses", "/v1/responses", {**common, "input": question}, answer)),
        (8, Case("sampled", "/v1/completions", noise | sampled | {"max_tokens": dice.randint(1, 12)}, None)),
        (12, Case("left", "/v1/completions", noise | {"max_tokens": 150}, None, 200, dice.expovariate(5))),
        (10, Case("bad", CHAT, *dice.choice(bad))),
        (1, Case("move", dice.choice(["/load", "/sleep", "/unload"]), {"model": model}, None)),
    ]
    return dice.choices([case for _, case in weighted], [weight for weight, _ in weighted])[0]


def pieces(route: str, frame: Json) -> Iterator[tuple[int, str, str | None]]:
    """Choice, text and finish, from a whole answer or from one frame of a stream."""
    if route == "/api/chat":
        yield 0, frame["message"]["content"], frame.get("done_reason")
    elif route == "/v1/messages":
        parts = frame.get("content") or [frame.get("delta", {})]
        yield 0, "".join(part.get("text", "") for part in parts), frame.get("delta", frame).get("stop_reason")
    elif route == "/v1/responses":
        text = "".join(part["text"] for item in frame.get("output", ()) for part in item["content"])
        status = frame.get("response", frame).get("status")
        yield 0, frame.get("delta", text), None if status == "in_progress" else status
    else:
        for choice in frame["choices"]:
            said = choice.get("message") or choice.get("delta") or {}
            calls = "".join(call["function"].get("arguments", "") for call in said.get("tool_calls") or ())
            yield choice["index"], (said.get("content") or "") + calls, choice["finish_reason"]


def judge(case: Case, status: int, text: str, met_an_unload: bool) -> str:
    """Raises if the outcome is wrong, and otherwise names it."""
    if met_an_unload and "unloaded while the request waited" in text:
        return "turned away by an unload"
    frames = [json.loads(line) for line in re.findall(r"^(?:data: )?(\{.*)", text, re.MULTILINE)]
    # After a keep-alive, an error comes as an event.
    assert status == case.status or text.startswith(": keep-alive"), f"the status is {status}"
    if case.status != 200:
        assert case.expected in frames[0]["error"]["message"], "the error does not name its cause"
        return "refused"
    if case.kind == "move":
        return "moved a model"
    choices: dict[int, tuple[str, str | None]] = {}
    for frame in frames:
        for index, piece, finish in pieces(case.route, frame):
            said, finished = choices.get(index, ("", None))
            choices[index] = said + piece, finish or finished
    assert isinstance(case.body, dict) and len(choices) == case.body.get("n", 1), "a choice is missing"
    outcome = "answered"
    for said, finish in choices.values():
        if met_an_unload and finish in ("canceled", "cancelled", "max_tokens"):
            # It may have been cut inside a character or a stop string, or the marker of a tool call or reasoning.
            whole = ANSWERS[COUNT] if case.kind == "stop" else case.expected
            is_prefix = whole is None or whole.startswith(said.rstrip("\ufffd")) or "<think>".startswith(said)
            assert is_prefix or case.kind == "tool", "the text before the unload is wrong"
            outcome = "cut short by an unload"
        elif case.expected is None:
            assert finish == "length", f"the finish is {finish}"
        else:
            assert said == case.expected, f"the text is {said!r}"
            assert finish in ("stop", "tool_calls", "end_turn", "completed"), f"the finish is {finish}"
    return outcome


class Soak:
    """A Soak sends cases to one server, and collects what went wrong."""

    def __init__(self, session: aiohttp.ClientSession, seed: int) -> None:
        self.outcomes, self.problems = Counter[str](), list[str]()
        self._session, self._dice = session, random.Random(seed)
        self._unloads_begun, self._unloads_ended = Counter[str](), Counter[str]()  # by model

    async def round(self, requests: int, clients: int) -> None:
        models = self._dice.choices(list(NAMES), list(NAMES.values()), k=requests)
        tenants = self._dice.choices(list(TENANTS), list(TENANTS.values()), k=requests)
        cases = zip([draw(self._dice, model) for model in models], models, tenants, strict=True)

        async def client() -> None:
            for case, model, tenant in cases:
                await self._send(case, model, "admin" if case.kind == "move" else tenant)

        await asyncio.gather(*(client() for _ in range(clients)))

    async def settle(self) -> None:
        deadline = time.monotonic() + PATIENCE_S / 10
        while any(held := await self.metrics("cache_in_use_ratio", "requests_running", "requests_waiting")):
            if time.monotonic() > deadline:
                self.problems.append(f"Pages, running and waiting requests that are left with no client: {held}")
                break
            await asyncio.sleep(0.05)

    async def metrics(self, *names: str) -> list[float]:
        async with self._session.get("/metrics") as response:
            text = await response.text()
        found = [re.findall(rf"^batching_{name}\b.* (\S+)$", text, re.MULTILINE) for name in names]
        assert all(found), f"/metrics lacks one of {names}"
        return [sum(map(float, values)) for values in found]

    async def _send(self, case: Case, model: str, tenant: str) -> None:
        unloads, ended_before = case.route == "/unload", self._unloads_ended[model]
        self._unloads_begun[model] += unloads
        body, text, outcome = case.body if isinstance(case.body, bytes) else json.dumps(case.body).encode(), "", "left"
        try:
            with suppress(*([TimeoutError] if case.leaves_after_s else [])):
                async with asyncio.timeout(case.leaves_after_s or PATIENCE_S):
                    async with self._session.post(case.route, data=body, headers={"x-api-key": tenant}) as response:
                        text = await response.text("utf-8")
                outcome = judge(case, response.status, text, self._unloads_begun[model] > ended_before)
        except Exception as error:
            outcome = "WRONG"
            self.problems.append(f"{error!r}, for {case}, which got {text[-1000:]!r}")
        self._unloads_ended[model] += unloads
        self.outcomes[outcome] += 1


async def run(url: str, server: psutil.Process, arguments: argparse.Namespace) -> list[str]:
    async with aiohttp.ClientSession(url, headers={"x-api-key": "admin"}, timeout=aiohttp.ClientTimeout()) as session:
        soak, sizes_mib, began = Soak(session, arguments.seed), [], time.monotonic()
        misbehaving = Misbehaving(url, MISBEHAVING_TENANT, list(NAMES), arguments.seed, arguments.bodies)
        for number in range(arguments.rounds):
            share = len(range(number, arguments.requests, arguments.rounds))
            known = len(soak.problems)
            async with misbehaving.meanwhile():
                await soak.round(share, arguments.clients)
            await soak.settle()
            # Which models happen to be loaded would otherwise hide a leak.
            (await session.post("/unload")).raise_for_status()
            sizes_mib.append(server.memory_info().rss / 2**20)
            done = f"{soak.outcomes.total()} requests in {time.monotonic() - began:.0f} s"
            print(f"{done}: {sizes_mib[-1]:.0f} MiB, {len(soak.problems)} problems", flush=True)
            for problem in soak.problems[known:][:5]:
                print(problem, file=sys.stderr)
        swaps, preemptions = await soak.metrics("swaps_total", "preemptions_total")
    print(*(f"{count} {outcome}" for outcome, count in soak.outcomes.most_common()), sep=", ")
    print("Misbehaving clients:", ", ".join(f"{count} {name}" for name, count in misbehaving.done.items()))
    print(f"{swaps:.0f} swaps, {preemptions:.0f} preemptions")
    settled = sizes_mib[len(sizes_mib) // 4 :]  # by then all code is imported, and the caches are full
    growth_mib = min(settled[-3:]) - min(settled[:3])
    if growth_mib > MOST_GROWTH_MIB:
        soak.problems.append(f"Memory grew by {growth_mib:.0f} MiB.")
    return soak.problems


def write_registry(folder: Path) -> Path:
    damaged = folder / "damaged"
    damaged.mkdir()
    for path in (MODELS / "tiny-fp16").iterdir():
        (damaged / path.name).write_bytes(path.read_bytes()[: 9999 if path.suffix == ".safetensors" else None])
    models = {name: {"model_dir": str(MODELS / name)} for name in NAMES} | {"damaged": {"model_dir": str(damaged)}}
    registry = folder / "registry.json"
    registry.write_text(json.dumps({"version": 1, "models": models}))
    return registry


def write_keys(folder: Path) -> Path:
    tenants = {
        name: {"sha256": hashlib.sha256(name.encode()).hexdigest(), "admin": name == "admin"}
        for name in (*TENANTS, MISBEHAVING_TENANT)
    }
    keys = folder / "keys.json"
    keys.write_text(json.dumps({"version": 1, "tenants": tenants}))
    return keys


def cap_resources(open_files: int, data_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    if data_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes, data_bytes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server, such as --device.")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=40, help="pages and memory are checked after each")
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bodies", type=int, default=48, help="of 60 MiB each, which a client starts and never ends")
    parser.add_argument("--open-files", type=int, default=1024, help="the server's limit")
    parser.add_argument("--data-gib", type=float, default=3, help="the server's limit on private memory; 0 for a GPU")
    arguments, others = parser.parse_known_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the misbehaving clients
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        registry, keys = write_registry(Path(folder)), write_keys(Path(folder))
        places = "--registry", str(registry), "--key-file", str(keys), "--cache-dir", folder
        command = [sys.executable, str(ROOT / "server.py"), *places, *FLAGS.split(), *others]
        caps = partial(cap_resources, arguments.open_files, int(arguments.data_gib * 2**30))
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, preexec_fn=caps) as server:
            try:
                ready = re.match(r"Ready at (\S+)", server.stdout.readline())
                if not ready:
                    sys.exit(f"The server did not start:\n{Path(log.name).read_text()}")
                problems = asyncio.run(run(ready[1], psutil.Process(server.pid), arguments))
                server.terminate()
                if server.wait(PATIENCE_S):
                    problems.append(f"SIGTERM ended the server with status {server.returncode}.")
            finally:
                server.kill()
        logged = Path(log.name).read_text()
        print(f"{logged.count('outlasted --swap-grace')} times, replies were preempted for a swap")
        if failure := re.search(r"(Traceback| ERROR |out of memory).{,3000}", logged, re.DOTALL):
            problems.append(f"The server logged: {failure[0]}")
    print(f"The server's peak memory was {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10} MiB")
    print(*problems[-3:], f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
