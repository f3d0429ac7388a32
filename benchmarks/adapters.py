"""Throughput with four adapters in a batch, against their base's. Run it as `python -m benchmarks.adapters FOLDER`.

It writes random adapters for the model in FOLDER, starts a server, and measures as load.py does.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from batching.checkpoint.source import open_source
from batching.layers.projections import projections
from batching.layers.specs import DecoderConfig
from batching.models import read_decoder_config
from batching.registry.adapters import CONFIG, TENSORS
from batching.registry.store import Entry, editing
from benchmarks.load import Workload, connect

ADAPTERS, RANK = 4, 16
TARGETS = {"attention": ".self_attn.", "all": "."}  # what the names of their projections have in them


def write_adapter(folder: Path, config: DecoderConfig, part_of_name: str, rank: int = RANK) -> None:
    tensors, noise = {}, np.random.default_rng(list(folder.name.encode()))
    for inputs, outputs in projections(config):
        for name, count in outputs.items():
            for factor, shape in {"A": (rank, inputs), "B": (count, rank)}.items() if part_of_name in name else ():
                values = (noise.random(shape, np.float32) - 0.5) / 50
                tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / TENSORS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


async def measure(url: str, vocabulary: int, arguments: argparse.Namespace) -> None:
    async with connect() as session:
        workload = Workload(session, url, "base", min(39999, vocabulary - 1), arguments.tokens, 1, arguments.repeats)
        base = statistics.median(await workload.rates([{}] * arguments.clients))
        print(f"the base: {base:.0f} tok/s", flush=True)
        for targets in TARGETS:
            clients = [{"model": f"{targets}-{number % ADAPTERS}"} for number in range(arguments.clients)]
            rate = statistics.median(await workload.rates(clients))
            print(f"{ADAPTERS} adapters on {targets} projections: {rate:.0f} tok/s, {rate / base:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in each prompt, and in each reply")
    parser.add_argument("--repeats", type=int, default=2, help="measurements to take the median of")
    arguments, flags = parser.parse_known_args()
    config = read_decoder_config(open_source(arguments.folder).config)
    if not config:
        parser.error("adapters need a model of a native family")
    with tempfile.TemporaryDirectory() as home:
        registry = Path(home, "registry.json")
        with editing(registry) as entries:
            entries["base"] = Entry(model_dir=arguments.folder.absolute())
            for targets, part_of_name in TARGETS.items():
                for name in (f"{targets}-{number}" for number in range(ADAPTERS)):
                    write_adapter(Path(home, name), config, part_of_name)
                    entries[name] = Entry(model_dir=Path(home, name), parent="base")
        command = sys.executable, Path(__file__).parents[1] / "server.py", "--registry", registry, "--model", "base"
        settings = "--port", "0", "--speculation", "off", "--lora-ranks", str(ADAPTERS * RANK)
        log, command = Path(home, "log"), [*command, *settings, *flags]
        with log.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True) as server:
            try:
                ready = re.match(r"Ready at (\S+)", server.stdout.readline())
                if not ready:
                    sys.exit("error: the server did not start")
                asyncio.run(measure(ready[1], config.vocab_size, arguments))
            finally:
                server.kill()
                sys.stderr.writelines(line for line in log.read_text().splitlines(True) if " INFO " not in line)


if __name__ == "__main__":
    main()
