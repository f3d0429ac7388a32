"""A GGUF file's perplexity through this server, from eight clients at once, beside llama.cpp's on the same tokens.

    python -m benchmarks.perplexity ~/llama.cpp MODEL.gguf [--cache-4bit]

The text is Python's language reference. As llama-perplexity does, it scores the second half of each window.
With --cache-4bit it reports what that flag adds, beside what llama.cpp's q4_0 cache adds.
"""

import argparse
import asyncio
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import cpu
from benchmarks.load import connect
from benchmarks.real_text import post

WINDOW_TOKENS = 256
TEXT = "\n".join(topics.values())


def text_for(windows: int) -> str:
    """More than enough."""
    return TEXT[: 10 * windows * WINDOW_TOKENS]


async def ours(file: Path, windows: int, *flags: str) -> tuple[list[float], int]:
    """The logprobs of the scored tokens, and the count of fallbacks."""
    server = Path(__file__).parents[1] / "server.py"
    command = sys.executable, server, "--max-seq-len", 4096, "--model", file, *flags
    async with connect() as session, cpu.serving(session, dict(os.environ), *command) as served:
        url = served.workload.url
        added = (await post(session, f"{url}/tokenize", prompt=""))["tokens"]  # BOS, which starts every window
        tokens = (await post(session, f"{url}/tokenize", prompt=text_for(windows)))["tokens"]

        async def scored(start: int) -> list[float]:
            window = added + tokens[start + len(added) : start + WINDOW_TOKENS]
            answer = await post(session, f"{url}/v1/completions", prompt=window, echo=True, logprobs=0, max_tokens=0)
            return answer["choices"][0]["logprobs"]["token_logprobs"][WINDOW_TOKENS // 2 + 1 :]

        scores = await asyncio.gather(*map(scored, range(0, windows * WINDOW_TOKENS, WINDOW_TOKENS)))
        return [logprob for window in scores for logprob in window], served.log.read_text().count("SLOW PATH")


def theirs(llama_cpp: Path, file: Path, windows: int, *flags: object) -> str:
    """llama-perplexity's output."""
    with tempfile.NamedTemporaryFile("w") as text:
        print(text_for(windows), file=text, flush=True)
        command = llama_cpp / "build/bin/llama-perplexity", "-m", file, "-f", text.name, "--no-escape"
        sizes = "-c", WINDOW_TOKENS, "--chunks", windows, "-t", cpu.THREADS
        return subprocess.check_output([*map(str, (*command, *sizes, *flags))], stderr=subprocess.STDOUT, text=True)


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.mean(logprobs))


def compare(llama_cpp: Path, file: Path, windows: int) -> None:
    logprobs, fallbacks = asyncio.run(ours(file, windows))
    own = perplexity(logprobs)
    peer = float(re.search(r"Final estimate: PPL = (\S+)", theirs(llama_cpp, file, windows))[1])
    print("| File | Perplexity | llama.cpp's | Difference | Fallbacks |\n|---|---|---|---|---|")
    print(f"| {file.stem} | {own:.3f} | {peer:.3f} | {own / peer - 1:+.2%} | {fallbacks} |")


def our_cache_row(wide: list[float], packed: list[float]) -> str:
    """The figures that llama-perplexity gives with --kl-divergence."""
    losses = [before - after for before, after in zip(wide, packed, strict=True)]
    ratio = math.exp(statistics.mean(losses))
    error = ratio * statistics.stdev(losses) / math.sqrt(len(losses))
    squares = [(math.exp(before) - math.exp(after)) ** 2 for before, after in zip(wide, packed, strict=True)]
    return cache_row("--cache-4bit", perplexity(wide), ratio, error, math.sqrt(statistics.mean(squares)))


def their_cache_row(output: str) -> str:
    def figure(label: str) -> tuple[float, float]:
        found = re.search(re.escape(label) + r" *: *(\S+) ± *(\S+)", output)
        return float(found[1]), float(found[2])

    wide, change = figure("Mean PPL(base)")[0], figure("RMS Δp")[0] / 100
    return cache_row("llama.cpp's q4_0", wide, *figure("Mean PPL(Q)/PPL(base)"), change)


def cache_row(cache: str, wide: float, ratio: float, error: float, change: float) -> str:
    return f"| {cache} | {wide:.3f} | {ratio - 1:+.1%} ± {error:.1%} | {change:.1%} |"


def compare_caches(llama_cpp: Path, file: Path, windows: int) -> None:
    print("| Cache | Perplexity without it | Added | RMS change of a token's probability |\n|---|---|---|---|")
    wide, packed = (asyncio.run(ours(file, windows, *flags))[0] for flags in ((), ("--cache-4bit",)))
    print(our_cache_row(wide, packed))
    with tempfile.NamedTemporaryFile() as logits:
        shared = "--flash-attn", "on", "--kl-divergence-base", logits.name
        theirs(llama_cpp, file, windows, *shared)
        q4_0 = "--kl-divergence", "-ctk", "q4_0", "-ctv", "q4_0"
        print(their_cache_row(theirs(llama_cpp, file, windows, *shared, *q4_0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, with llama-perplexity in build/bin")
    parser.add_argument("file", type=Path)
    parser.add_argument("--cache-4bit", action="store_true")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} tokens each")
    arguments = parser.parse_args()
    (compare_caches if arguments.cache_4bit else compare)(arguments.llama_cpp, arguments.file, arguments.windows)
