"""Time and memory of large requests, at a size and at ten times that; and a stream's pauses beside huge ones."""

import argparse
import base64
import io
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from PIL import Image

ROOT = Path(__file__).parents[1]
SEEING = ROOT / "tests" / "data" / "vision" / "gemma3"
CHAT, RAW, COUNT = "/v1/chat/completions", "/v1/completions", "/v1/messages/count_tokens"
ONE = {"prompt": "x", "max_tokens": 1}
REPLY = {"prompt": "x", "max_tokens": 64, "ignore_eos": True}


def turns(count: int) -> list[dict]:
    return [{"role": ("user", "assistant")[place % 2], "content": f"Turn {place}. " * 20} for place in range(count)]


def schema(count: int) -> dict:
    return {"type": "object", "properties": {f"field{place}": {"type": "integer"} for place in range(count)}}


def tools(count: int) -> list[dict]:
    return [{"name": f"tool{place}", "input_schema": schema(10)} for place in range(count)]


def showing(picture: Image.Image) -> dict:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"messages": [{"role": "user", "content": [{"image_url": url}]}], "max_tokens": 1}


def noise(size_kb: int) -> Image.Image:
    return Image.frombytes("L", (1000, size_kb), random.randbytes(1000 * size_kb))


# Each has its route, its usual size, and the body for a size.
GROWING: dict[str, tuple[str, int, Callable[[int], dict]]] = {
    "body, MB": (RAW, 5, lambda n: ONE | {"user": "x" * 10**6 * n}),
    "JSON nesting": (RAW, 6, lambda n: ONE | {"unknown": json.loads("[" * n + "]" * n)}),
    "JSON values": ("/detokenize", 90_000, lambda n: {"tokens": [100] * n}),
    "counted characters": ("/tokenize", 300_000, lambda n: {"prompt": "word " * (n // 5)}),
    "messages": (COUNT, 500, lambda n: {"messages": turns(n)}),
    "tools": (COUNT, 100, lambda n: {"messages": turns(1), "tools": tools(n)}),
    "schema fields": (RAW, 100, lambda n: ONE | {"guided_json": schema(n)}),
    "queued prompts": (RAW, 500, lambda n: ONE | {"prompt": ["x"] * n}),
    "n": (RAW, 12, lambda n: REPLY | {"n": n}),
    "logprobs": (RAW, 2, lambda n: REPLY | {"logprobs": n}),
    "stop strings": (RAW, 25, lambda n: REPLY | {"stop": [f"e{place:030}" for place in range(n)]}),
    "banned strings": (RAW, 400, lambda n: REPLY | {"banned_strings": [f"word {place}" for place in range(n)]}),
    "image file, kB": (CHAT, 3000, lambda n: showing(noise(n))),
    "image pixels, thousands": (CHAT, 6000, lambda n: showing(Image.new("RGB", (5000, n // 5 + 1), n % 256))),
}
HUGE: dict[str, tuple[str, Callable[[], dict]]] = {
    "nothing": (RAW, lambda: ONE),
    "a 20 MB prompt": (RAW, lambda: {"prompt": "word " * 4_000_000}),
    "a 20 MB chat": (CHAT, lambda: {"messages": "word " * 4_000_000}),
    "a 100 MB body": (RAW, lambda: {"prompt": "word " * 20_000_000}),
    "10 million token ids": (RAW, lambda: {"prompt": [5] * 10**7}),
    "999,000 wrong token ids": (RAW, lambda: {"prompt": [0.5] * 999_000}),
    "39,000 messages": (CHAT, lambda: {"messages": turns(39_000)}),
}


@contextmanager
def serving(flags: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, ROOT / "server.py", "--port", "0", "--stream-interval", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            ready = re.fullmatch(r"Ready at (\S+)\n", server.stdout.readline())
            if not ready:
                sys.exit("The server did not start. Run server.py with the same flags to see why.")
            with httpx.Client(base_url=ready[1], timeout=None, trust_env=False) as client:
                client.post(RAW, json=REPLY | {"n": 4}).raise_for_status()
                yield client, psutil.Process(server.pid)
        finally:
            server.kill()


def measure(client: httpx.Client, server: psutil.Process, route: str, body: bytes) -> tuple[int, float, float]:
    """The status, the server's CPU seconds, and its highest memory in MiB."""
    peak_bytes, done = server.memory_info().rss, threading.Event()

    def watch() -> None:
        nonlocal peak_bytes
        while not done.wait(0.002):
            peak_bytes = max(peak_bytes, server.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    before_s = sum(server.cpu_times()[:2])
    status = client.post(route, content=body).status_code
    spent_s = sum(server.cpu_times()[:2]) - before_s
    done.set()
    watcher.join()
    return status, spent_s, peak_bytes / 2**20


def growth(name: str, flags: list[str], runs: int) -> None:
    """On a server of its own, since freed memory is not always given back. Each run differs, to miss the caches."""
    route, usual, body_of = GROWING[name]
    with serving([*flags, "--model", str(SEEING)] if name.startswith("image") else flags) as (client, server):
        client.post(route, json=body_of(1))
        idle_mib, cells = server.memory_info().rss / 2**20, []
        for size in (usual, 10 * usual):
            bodies = (json.dumps(body_of(size - run * (size > 20))).encode() for run in range(runs))
            statuses, spent_s, peaks_mib = zip(*(measure(client, server, route, body) for body in bodies), strict=True)
            assert set(statuses) == {200}, f"{name} at {size} got {statuses}"
            cells += [f"{size:,}", f"{statistics.median(spent_s):.2f} s", f"{max(peaks_mib) - idle_mib:.0f} MiB"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def beside_a_stream(client: httpx.Client, route: str, body: bytes) -> tuple[int, float, float]:
    """The status, the seconds until it came, and the stream's longest pause meanwhile."""
    arrivals, flowing, done = [], threading.Event(), threading.Event()

    def stream() -> None:
        while not done.is_set():
            with client.stream("POST", RAW, json=REPLY | {"max_tokens": 2000, "stream": True}) as response:
                for _ in response.iter_raw():
                    arrivals.append(time.perf_counter())
                    flowing.set()
                    if done.is_set():
                        return

    streamer = threading.Thread(target=stream)
    streamer.start()
    flowing.wait()
    began = time.perf_counter()
    status = client.post(route, content=body).status_code
    spent_s = time.perf_counter() - began
    time.sleep(0.2)
    done.set()
    streamer.join()
    return status, spent_s, max(later - earlier for earlier, later in pairwise(arrivals))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default=str(ROOT / "tests" / "data" / "tiny-fp16"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", action="append", choices=[*GROWING, "stream"])
    arguments, flags = parser.parse_known_args()
    flags, chosen = ["--model", arguments.model, *flags], arguments.only or [*GROWING, "stream"]
    print("| What grows | Size | CPU | Memory | Size | CPU | Memory |\n|---|---|---|---|---|---|---|")
    for name in filter(GROWING.__contains__, chosen):
        growth(name, flags, arguments.runs)
    if "stream" in chosen:
        print("\n| Beside a stream | Status | Answered in | The stream's longest pause |\n|---|---|---|---|")
        with serving(flags) as (client, _):
            for name, (route, make_body) in HUGE.items():
                body = json.dumps(make_body()).encode()
                results = [beside_a_stream(client, route, body) for _ in range(arguments.runs)]
                status, spent_s, pause_s = map(statistics.median_low, zip(*results, strict=True))
                print(f"| {name} | {status} | {spent_s:.2f} s | {1000 * pause_s:.0f} ms |", flush=True)
