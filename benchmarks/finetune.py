"""Train a few steps through a server on a GPU, beside a stream, and report the speed and the peak of memory."""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from batching.runtime.backend import TorchBackend
from batching.runtime.device import open_device
from tests.support.server import serve

GIB = 1 << 30


def examples(server, count: int, tokens: int) -> bytes:
    """Of a little under `tokens` each, half of them the assistant's."""

    def words(length: int) -> str:
        return "".join(random.choices("etaoinshr ", k=length))

    per_letter = server.complete(words(1000), max_tokens=1).usage.prompt_tokens / 1000
    half = int(0.97 * (tokens - 64) / per_letter / 2)
    talks = ([{"role": role, "content": words(half)} for role in ("user", "assistant")] for _ in range(count))
    return "\n".join(json.dumps({"messages": talk}) for talk in talks).encode()


def stream(server, tokens: int = 200) -> list[float]:
    """The seconds between its deltas."""
    with server.complete("Hello", max_tokens=tokens, stream=True, extra_body={"ignore_eos": True}) as chunks:
        return [after - before for before, after in pairwise([time.perf_counter() for _ in chunks])]


def summary(gaps: list[float]) -> str:
    return f"{len(gaps) / sum(gaps):.0f} deltas a second, longest pause {max(gaps) * 1000:.0f} ms"


def main(model: str, device: str | None, limit: float, steps: int, tokens: int, batch_size: int) -> None:
    opened = open_device(device, limit)
    backend, on_gpu = TorchBackend(opened), opened.is_gpu
    with (
        tempfile.TemporaryDirectory() as home,
        serve(
            model, backend=backend, registry=Path(home, "registry.json"), cache_tokens=None, stream_interval=0
        ) as server,
    ):
        jobs, model_manager = server.openai.fine_tuning.jobs, server.engine.model_manager
        data = server.openai.files.create(
            file=("x.jsonl", examples(server, steps * batch_size, tokens)), purpose="fine-tune"
        )
        stream(server)
        print(f"A stream alone: {summary(stream(server))}")
        job = jobs.create(
            model=server.model, training_file=data.id, hyperparameters={"n_epochs": 1, "batch_size": batch_size}
        )
        seen, times, beside, resting = set(), [], None, 0
        while not job.finished_at:
            time.sleep(0.05)
            job = jobs.retrieve(job.id)
            for event in reversed(jobs.list_events(job.id, limit=100).data):
                if event.id in seen:
                    continue
                seen.add(event.id)
                print(event.message, flush=True)
                times += [time.perf_counter()] * bool(event.data)
                if event.message.startswith("The job waits. Training needs"):
                    sys.exit(1)
            if job.status == "running" and not resting:
                print("Granted, in GiB:", {name: round(size / GIB, 2) for name, size in model_manager.grants().items()})
                resting = torch.cuda.memory_allocated() if on_gpu else 1
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats()
            if len(times) == steps - 1 and not beside:  # the last step shares the device
                beside = threading.Thread(target=lambda: print(f"Beside training: {summary(stream(server))}"))
                beside.start()
        if job.status != "succeeded":
            sys.exit(1)
        beside and beside.join()
        step_s = (times[-2] - times[0]) / (steps - 2)
        print(f"Alone, a step takes {step_s:.2f} s: {job.trained_tokens / steps / step_s:.0f} tokens a second.")
        if on_gpu:
            print(f"Training's own peak: {(torch.cuda.max_memory_allocated() - resting) / GIB:.2f} GiB")
            print(f"Peak reserved by torch: {torch.cuda.max_memory_reserved() / GIB:.2f} GiB, of {limit:g}")
        print(f"{job.fine_tuned_model} says {server.say('Hello', model=job.fine_tuned_model, max_tokens=4)!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device")
    parser.add_argument("--memory-limit", type=float, default=24, help="GiB")
    parser.add_argument("--steps", type=int, default=4, help="at least 3")
    parser.add_argument("--tokens", type=int, default=1024, help="in each example")
    parser.add_argument("--batch-size", type=int, default=16)
    main(*vars(parser.parse_args()).values())
