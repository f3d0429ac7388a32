"""A GGUF file's perplexity through this server, from eight clients at once, beside llama.cpp's on the same tokens.

    python -m benchmarks.perplexity ~/llama.cpp MODEL.gguf

The text is Python's language reference. As llama-perplexity does, it scores the second half of each window.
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

WINDOWS, WINDOW_TOKENS = 8, 256
TEXT = "\n".join(topics.values())[: 10 * WINDOWS * WINDOW_TOKENS]


async def ours(file: Path) -> tuple[float, int]:
    """With the count of fallbacks."""
    command = sys.executable, Path(__file__).parents[1] / "server.py", "--max-seq-len", 4096, "--model", file
    async with connect() as session, cpu.serving(session, dict(os.environ), *command) as served:
        url = served.workload.url
        added = (await post(session, f"{url}/tokenize", prompt=""))["tokens"]  # BOS, which starts every window
        tokens = (await post(session, f"{url}/tokenize", prompt=TEXT))["tokens"]

        async def scored(start: int) -> list[float]:
            window = added + tokens[start + len(added) : start + WINDOW_TOKENS]
            answer = await post(session, f"{url}/v1/completions", prompt=window, echo=True, logprobs=0, max_tokens=0)
            return answer["choices"][0]["logprobs"]["token_logprobs"][WINDOW_TOKENS // 2 + 1 :]

        windows = await asyncio.gather(*map(scored, range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS)))
        mean = statistics.mean(logprob for window in windows for logprob in window)
        return math.exp(-mean), served.log.read_text().count("SLOW PATH")


def theirs(llama_cpp: Path, file: Path) -> float:
    with tempfile.NamedTemporaryFile("w") as text:
        print(TEXT, file=text, flush=True)
        command = llama_cpp / "build/bin/llama-perplexity", "-m", file, "-f", text.name, "--no-escape"
        sizes = "-c", WINDOW_TOKENS, "--chunks", WINDOWS, "-t", cpu.THREADS
        output = subprocess.check_output([*command, *map(str, sizes)], stderr=subprocess.STDOUT, text=True)
    return float(re.search(r"Final estimate: PPL = (\S+)", output)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, with llama-perplexity in build/bin")
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    (own, fallbacks), peer = asyncio.run(ours(arguments.file)), theirs(arguments.llama_cpp, arguments.file)
    print("| File | Perplexity | llama.cpp's | Difference | Fallbacks |\n|---|---|---|---|---|")
    print(f"| {arguments.file.stem} | {own:.3f} | {peer:.3f} | {own / peer - 1:+.2%} | {fallbacks} |")
