"""Compile every kernel of some models for a GPU that is not there. Prints what was compiled, as JSON.

A folder whose name ends in 8bit gets an 8-bit cache.

python -m tests.ops.compile_for 86 FOLDER...
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from batching.ops.reference.lora import example_arguments
from batching.ops.triton.launch import intercept_launches
from batching.runtime.backend import TorchBackend
from batching.runtime.kernel_warmup import Warmup, speculative_steps
from batching.scheduling.scheduler import Scheduler
from batching.settings import Sampling
from batching.types.request import Request
from tests.support.devices import PaddingGPU
from tests.support.direct import load


class AbsentDriver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = self.get_current_stream = lambda *device: 0


def main(architecture, folders):
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    device, compiled = PaddingGPU(), []
    device.capability, device.processors = divmod(architecture, 10), 82
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["fn"].name)
    Warmup.verify = lambda self, kernels, matmuls: kernels  # nothing can run here

    for folder in folders:
        kernels, began = {}, time.monotonic()

        def note(launch, kernels=kernels):
            kernel = launch.compile()
            kernels[kernel.hash] = {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "mma": any(name in kernel.asm["ptx"] for name in ("mma.sync", "wgmma.mma_async")),
            }

        with intercept_launches(lambda launch: None):
            sizes = {"max_input_len": 300, "cache_tokens": 4000, "cache_8bit": folder.name.endswith("8bit")}
            runner = load(folder, TorchBackend(device), speculates=True, kernels="triton", embeddings="host", **sizes)
        at_load, load_s = len(compiled), time.monotonic() - began
        scheduler = Scheduler(replace(runner.capacity, speculates=False), b"")
        for number in range(40):
            scheduler.add_request(Request(None, (5,) * (1 + number), Sampling(), 0, 1 + number, frozenset()))
        with intercept_launches(note):
            runner.kernels.adapt(*example_arguments(runner.logits.dtype, 4096, 4096, 1024), 4096, 1024)
            while plan := scheduler.schedule():
                runner.forward(plan)
                runner.sample(plan)
                scheduler.update_from_output(runner.collect())
            for plan in speculative_steps(runner.decoder.config):
                runner.forward(plan)
                runner.sample(plan)
                runner.collect()
        print(json.dumps({"kernels": list(kernels.values()), "late": compiled[at_load:], "load_s": load_s}))


if __name__ == "__main__":
    main(int(sys.argv[1]), map(Path, sys.argv[2:]))
