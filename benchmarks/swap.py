"""Time the first token after the start of a server, and after its model has slept."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

SERVER = Path(__file__).parents[1] / "server.py"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url: str, **body: object) -> None:
    with OPENER.open(url, json.dumps(body).encode()) as response:
        response.read()


def first_token(url: str, seed: int) -> None:
    """After 64 tokens that no cache has."""
    post(f"{url}/v1/completions", prompt=[100 + seed, *range(200, 263)], max_tokens=1, temperature=0)


def measure(flags: list[str], wakes: int) -> tuple[float, list[float], list[float], list[float]]:
    """Seconds from the start, from sleep and while loaded; and the link's GB/s in each wake."""
    began, asleep, loaded = time.perf_counter(), [], []
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, SERVER, "--port", "0", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                ready = re.fullmatch(r"Ready at (\S+)\n", server.stdout.readline())
                if not ready:
                    log.seek(0)
                    sys.exit(log.read())
                first_token(ready[1], 0)
                from_start = time.perf_counter() - began
                for turn in range(wakes):
                    post(f"{ready[1]}/sleep")
                    for seed, times in enumerate((asleep, loaded), 2 * turn + 1):
                        began = time.perf_counter()
                        first_token(ready[1], seed)
                        times.append(time.perf_counter() - began)
            finally:
                server.terminate()
        log.seek(0)
        return from_start, asleep, loaded, [float(speed) for speed in re.findall(r"at ([\d.]+) GB/s", log.read())]


def summary(values: list[float], unit: str) -> str:
    return f"{statistics.median(values):.2f} {unit} ({min(values):.2f} to {max(values):.2f})" if values else "none"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, such as --model, go to the server.")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--wakes", type=int, default=3, help="for each start")
    arguments, flags = parser.parse_known_args()
    measure(flags, 0)  # warms the disk's and the kernels' caches
    starts, *lists = zip(*(measure(flags, arguments.wakes) for _ in range(arguments.starts)), strict=True)
    asleep, loaded, speeds = ([value for run in runs for value in run] for runs in lists)
    print(f"from the start  {summary(list(starts), 's')}")
    print(f"from sleep      {summary(asleep, 's')}")
    print(f"while loaded    {summary(loaded, 's')}")
    print(f"link            {summary(speeds, 'GB/s')}")
