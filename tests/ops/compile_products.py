"""Compile the products and the experts' kernels for a card that is not there. Prints a line of JSON for each.

python -m tests.ops.compile_products 86 Q4_K+Q6_K:1,64 experts/IQ4_XS:1 experts/16-bit:64
"""

import json
import re
import subprocess
import sys
import tempfile
import time

import torch
import triton

from batching.ops import experts_triton
from batching.ops.launch import diverted
from tests.ops.compile_for import AbsentDriver
from tests.ops.matrices import chooser, of_type
from tests.support.devices import PaddingCard

LANE_WEIGHTS = 64  # in one turn of a quantized product's loop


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
    jumps = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.*0x(\w+)", text))]
    loops = [{at for at in code if first <= at <= last} for first, last in jumps]
    loops = [loop for loop in loops if any("MMA" in code[at] for at in loop)]
    inner = [[code[at] for at in loop] for loop in loops if not any(other < loop for other in loops)]
    return {
        "name": kernel.name,
        "seconds": round(seconds, 1),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "instructions_per_weight": [round(len(loop) / LANE_WEIGHTS, 2) for loop in inner],
        # Spills, weights that change lanes, and loads that are not fetched ahead.
        "detours": [text for loop in inner for text in loop if re.search(r"\b(STL|LDL|STS|STSM|SHFL|LDG)\b", text)],
    }


def launches(name, tokens, device):
    grouped, names, found = name.startswith("experts/"), name.removeprefix("experts/").split("+"), []
    dtype = torch.bfloat16 if names == ["16-bit"] else torch.float16
    products, x = chooser(["triton"], device, dtype), torch.zeros(tokens, 4096, dtype=dtype)
    parts = [torch.zeros(256, 4096) if each == "16-bit" else of_type(each, 256, 4096) for each in names]
    with diverted(found.append):
        if grouped:
            routes = experts_triton.route(x[:, :256], 8, True, torch.ones(256))
            slots = products.build_experts([[part] for part in parts], 8, torch.zeros(8, 32 * len(parts)))(x, routes)
            experts_triton.combine(slots, routes, slots[:tokens], x[:, :1])
        else:
            products.build(parts)(x)
    return found


def main(architecture, cases):
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    device = PaddingCard()
    for name, batches in (case.split(":") for case in cases):
        for tokens in map(int, batches.split(",")):
            for launch in launches(name, tokens, device):
                print(json.dumps({"case": name, "tokens": tokens} | describe(launch)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
