"""Whether a random load changes a bit of a model's replies, and what --deterministic costs.

Run it as `python -m benchmarks.determinism MODEL`, with a folder or a GGUF file.
"""

import argparse
import asyncio
import statistics
import sys
from pathlib import Path

from batching import Server
from batching.report.random_load import RandomLoad
from batching.runtime.backend import TorchBackend
from batching.runtime.device import open_device
from benchmarks.load import Workload, connect


async def count_changes(arguments: argparse.Namespace) -> int:
    changes = 0
    for seed in range(arguments.seeds):
        load = RandomLoad(arguments.model, {"deterministic": True}, seed=seed)
        outcome = await load.run(TorchBackend(open_device(arguments.device)))
        print(f"seed {seed}: {outcome}", flush=True)
        changes += len(outcome.changes)
    return changes


async def rates(arguments: argparse.Namespace, deterministic: bool) -> list[float]:
    settings = {"device": arguments.device, "speculation": "off", "deterministic": deterministic}
    async with Server(arguments.model, **settings) as server, connect() as session:
        workload = Workload(session, server.url, None, tokens=arguments.tokens, rounds=1)
        return [statistics.median(await workload.rates([{}] * clients)) for clients in arguments.clients]


async def compare_speeds(arguments: argparse.Namespace) -> None:
    by_mode = await rates(arguments, deterministic=False), await rates(arguments, deterministic=True)
    print("| Clients | Default, tok/s | --deterministic | Ratio |\n|---|---|---|---|")
    for clients, default, deterministic in zip(arguments.clients, *by_mode, strict=True):
        print(f"| {clients} | {default:.0f} | {deterministic:.0f} | {deterministic / default:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=2, help="random loads to run")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 8], help="to time; give none to time nothing")
    parser.add_argument("--tokens", type=int, default=128, help="in each timed prompt, and in each reply")
    arguments = parser.parse_args()
    if asyncio.run(count_changes(arguments)):
        sys.exit("error: some replies changed")
    if arguments.clients:
        asyncio.run(compare_speeds(arguments))


if __name__ == "__main__":
    main()
