"""Compile the matmuls and the experts' kernels for a GPU that is not there. Prints a line of JSON for each.

python -m tests.ops.compile_matmuls 86 Q4_K+Q6_K:1,64 IQ2_XS:16:bfloat16 experts/IQ4_XS:1 experts/16-bit:64

With --every-shape it also compiles the launch shapes that are timed against the defaults.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import triton

from batching.ops.triton import moe
from batching.ops.triton.launch import intercept_launches
from batching.ops.triton.tuning import Tuner
from tests.ops.compile_for import AbsentDriver
from tests.support.devices import PaddingGPU
from tests.support.matrices import chooser, of_type

LANE_WEIGHTS = 64  # in one turn of a quantized matmul's loop
# Spills, weights that change lanes, and loads that are not fetched ahead. Only lookups in a grid are CONSTANT loads.
DETOURS = r"\b(STL|LDL|STS|STSM|SHFL|LDG(?!\S*CONSTANT))\b"


def describe(launch):
    began, kernel = time.monotonic(), launch.compile()
    seconds = time.monotonic() - began
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        sass = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name], text=True
        )
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    jumps = []
    for at, text in code.items():
        if branch := re.search(r"BRA.*0x(\w+)", text):
            jumps.append((int(branch[1], 16), at))
    loops = [{at for at in code if first <= at <= last} for first, last in jumps]
    loops = [loop for loop in loops if any("MMA" in code[at] for at in loop)]
    inner = [[code[at] for at in loop] for loop in loops if not any(other < loop for other in loops)]
    return {
        "name": kernel.name,
        "shape": [launch.constants.get(name) for name in ("TOKENS", "OUTPUTS", "num_stages")],
        "warps": kernel.metadata.num_warps,
        "seconds": round(seconds, 1),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "instructions_per_weight": [round(len(loop) / LANE_WEIGHTS, 2) for loop in inner],
        "detours": [text for loop in inner for text in loop if re.search(DETOURS, text)],
        "spilled_bytes": int(re.search(r"STACK:(\d+)", sass)[1]),
    }


def launches(name, tokens, dtype, device, every=False):
    grouped, names, found = name.startswith("experts/"), name.removeprefix("experts/").split("+"), []
    matmuls, x = chooser(["triton"], device, dtype), torch.zeros(tokens, 4096, dtype=dtype)
    parts = [torch.zeros(256, 4096) if each == "16-bit" else of_type(each, 256, 4096) for each in names]
    with (
        intercept_launches(found.append),
        Tuner(x.device, Path(os.devnull), None, None).listing() if every else nullcontext(),
    ):
        if grouped:
            routes = moe.route(x[:, :256], 8, True, torch.ones(256))
            slots = matmuls.build_experts([[part] for part in parts], 8, torch.zeros(8, 32 * len(parts)))(x, routes)
            moe.combine(slots, routes, slots[:tokens], x[:, :1])
        else:
            matmuls.build(parts)(x)
    return {launch.variant: launch for launch in found}.values()


def main(architecture, cases, every):
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    device = PaddingGPU()
    for name, batches, *named in (case.split(":") for case in cases):
        dtype = getattr(torch, named[0] if named else "float16")
        for tokens in map(int, batches.split(",")):
            for launch in launches(name, tokens, dtype, device, every):
                print(json.dumps({"case": name, "dtype": str(dtype), "tokens": tokens} | describe(launch)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), [each for each in sys.argv[2:] if each != "--every-shape"], "--every-shape" in sys.argv)
