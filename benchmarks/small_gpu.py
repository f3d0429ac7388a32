"""Serves a GGUF model of real size on a CPU that acts as a small GPU, to check expert offload where there is no GPU.

python -m benchmarks.small_gpu FILE.gguf --memory-limit 12 [--compare]

The server, its placement, the expert cache and the streaming are the real ones, with every background copy as late as
it may be. The CPU's kernels stand in for Triton's. The cache's pool is a temporary file beside FILE, so that the host
need not hold the GPU's memory too. The speeds say nothing about a GPU's.
"""

import argparse
import logging
import mmap
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from unittest.mock import patch

import torch

from batching.memory.ledger import GIB, GPU_DEFAULTS, gpu_budget
from batching.ops.cpu.layers import cpu_kernels
from batching.ops.matmul.base import MatmulTarget
from batching.ops.matmul.cpu import CpuMatmulBackend
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from tests.support.devices import LateCopies, SmallGPU
from tests.support.server import Client, serve

PROMPT_TOKENS = 300, 5, 9  # the first is long enough to stream
TOLERANCE = 0.02  # of a logprob


class FileBackedGPU(LateCopies, SmallGPU):
    """It has what is free of an idle GPU of that size."""

    defaults = GPU_DEFAULTS

    def __init__(self, gib: float, folder: Path) -> None:
        super().__init__(gpu_budget(int(gib * GIB), 0) / 2**20)
        self.name, self.label, self._folder = f"a stand-in for a GPU of {gib:g} GiB", "gpu0", folder

    def empty_words(self, *shape: int) -> torch.Tensor:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.truncate(4 * prod(shape))
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.int32).view(shape)


@contextmanager
def cpu_kernels_on_the_gpu() -> Iterator[None]:
    """An expert is packed for them anew in each step, from where the cache has it."""
    scratch = MatmulTarget(
        torch.device("cpu"), torch.float32, 1, (0, 0), torch.clone, True, partial(torch.empty, dtype=torch.uint8)
    )
    with (
        patch("batching.memory.load_choices._gpu_backends", lambda *_: ("cpu",)),
        patch("batching.runtime.native_model.NativeModel.candidate_kernels", lambda _: cpu_kernels()),
        patch("batching.runtime.kernel_warmup.Warmup.compile"),
        patch("batching.runtime.kernel_warmup.Warmup.verify", lambda _, kernels, matmuls: kernels),
        patch("batching.ops.matmul.looped_records._multiply", lambda x, m: CpuMatmulBackend(scratch).build([m])(x)),
    ):
        yield


def ask_together(server: Client, reply_tokens: int) -> list[tuple[list[int], list[float]]]:
    """Each reply's tokens and logprobs. The prompts of one request reach the scheduler together."""
    prompts = [random.Random(length).choices(range(300, 1000), k=length) for length in PROMPT_TOKENS]
    fields = {"ignore_eos": True, "return_token_ids": True}
    answer = server.complete(prompts, max_tokens=reply_tokens, temperature=2, seed=1, logprobs=0, extra_body=fields)
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in answer.choices]


def main(file: Path, limit_gib: float, reply_tokens: int, compare: bool, expert_cache: float | None) -> None:
    settings = {"dtype": "float32", "max_seq_len": 4096, "cache_tokens": None, "prompt_cache_memory": 0}
    gpu = FileBackedGPU(limit_gib, file.parent)
    began = time.monotonic()
    backend = TorchBackend(gpu, eager=True)
    with (
        cpu_kernels_on_the_gpu(),
        serve(file, backend=backend, embeddings="device", expert_cache=expert_cache, **settings) as server,
    ):
        print(f"Ready after {time.monotonic() - began:.0f} s.", flush=True)
        replies = ask_together(server, reply_tokens)
        print(f"{len(replies)} replies of {reply_tokens} tokens after {time.monotonic() - began:.0f} s.")
        print(f"{gpu.background_jobs} layers were streamed.")
        lines = server.http.get("/metrics").text.splitlines()
        print(
            *(line for line in lines if line.startswith(("batching_expert", "batching_device"))), sep="\n", flush=True
        )
    if not compare:
        return

    with serve(file, backend=TorchBackend(Device()), **settings | {"cache_tokens": 4096}) as server:
        expected = ask_together(server, reply_tokens)
    pairs = list(zip(replies, expected, strict=True))
    if any(found[0] != wanted[0] for found, wanted in pairs):
        raise SystemExit("The whole model on the CPU gives other tokens.")
    gap = max(abs(a - b) for found, wanted in pairs for a, b in zip(found[1], wanted[1], strict=True))
    print(f"The whole model on the CPU gives the same tokens, with logprobs within {gap:.1g}.")
    raise SystemExit(gap > TOLERANCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--memory-limit", type=float, default=12, help="GiB of the GPU")
    parser.add_argument("--expert-cache", type=float, help="as the server's")
    parser.add_argument("--tokens", type=int, default=8, help="in each reply")
    parser.add_argument("--compare", action="store_true", help="then serve it on the CPU, and compare the replies")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("batching").setLevel(logging.INFO)
    main(arguments.file, arguments.memory_limit, arguments.tokens, arguments.compare, arguments.expert_cache)
