"""Writes the EXL3 files beside this file: `python write_exl3.py exl3-mixed exl3-moe exl3-gpt-oss`.

exllamav3's quantizer needs a GPU, but any bits are a valid trellis. So they are random, and exllamav3 decodes them:
its `LinearEXL3.get_weight_tensor`, over its CUDA kernel `reconstruct_kernel`, which g++ compiles for the CPU.
"""

import ctypes
import importlib
import importlib.util
import itertools
import subprocess
import sys
import tempfile
import types
import zlib
from functools import cache, partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file
from write import EXPERTS, main, random_model, rewrite

# Each codebook at each width that exllamav3 has a kernel for.
KINDS = [*itertools.product(("3inst", "mcg", "mul1"), range(1, 9)), ("mul1", 1.5), ("mul1", 2.5), ("mul1", 3.5)]

# As much of CUDA as that kernel uses. A block's threads are the host's. USE_ROCM chooses exllamav3's C++ over its PTX.
CUDA_ON_A_CPU = """
#include <barrier>
#include <bit>
#include <cstdint>
#include <thread>
#include <vector>
#define USE_ROCM
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ alignas(16) static
#define register
using half = _Float16;
using __half = half;
struct half2 { half x, y; };
struct int4 { int x, y, z, w; };
struct dim3 { int x, y; };
static thread_local dim3 threadIdx, blockIdx;
static dim3 gridDim;
static std::barrier<> block_barrier(256);
inline void __syncthreads() { block_barrier.arrive_and_wait(); }
inline half2 __shfl_down_sync(unsigned, half2 value, int distance, int) {
    static half2 values[256];
    values[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x % 32 + distance < 32) value = values[threadIdx.x + distance];
    __syncthreads();
    return value;
}
inline half __low2half(half2 a) { return a.x; }
inline half __high2half(half2 a) { return a.y; }
inline half2 __halves2half2(half a, half b) { return {a, b}; }
inline half2 __half2half2(half a) { return {a, a}; }
inline half2 __lows2half2(half2 a, half2 b) { return {a.x, b.x}; }
inline half2 __highs2half2(half2 a, half2 b) { return {a.y, b.y}; }
inline half __ushort_as_half(uint16_t bits) { return std::bit_cast<half>(bits); }
inline float __half2float(half a) { return a; }
inline half __hadd(half a, half b) { return (double)a + (double)b; }
inline half __hfma(half a, half b, half c) { return (double)a * (double)b + (double)c; }
inline half2 __hadd2(half2 a, half2 b) { return {__hadd(a.x, b.x), __hadd(a.y, b.y)}; }
inline half2 __hfma2(half2 a, half2 b, half2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int n) { return ((uint64_t)high << 32 | low) >> (n & 31); }
inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}
uint32_t bfe64(uint32_t, uint32_t, int, int);  // only named by code that the kernel does not use
using FragB = half2[2];
#define FSHF_IMM(to, low, high, n) (to) = exl3_shf_r_wrap(low, high, n)
#define BFE16_IMM(to, from, n) (to) = exl3_bfe_u32_16(from, n)
"""
LAUNCHER = """
extern "C" void reconstruct_{index}(half *weights, const uint16_t *trellis, int input_tiles, int output_tiles) {{
    gridDim = {{output_tiles / 8, input_tiles}};
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 256; thread++) threads.emplace_back([=] {{
        threadIdx.x = thread;
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {{
                reconstruct_kernel<{whole_bits}, {codebook}, {half_bit}>(weights, trellis, output_tiles, 0);
                __syncthreads();
            }}
    }});
}}
"""


def between(path, start, end):
    text = path.read_text()
    return text[text.index(start) : text.index(end)]


def compile_kernels(sources):
    code = CUDA_ON_A_CPU + between(sources / "util.cuh", "union half2_uint32", "// Raise (with")
    code += '#include "quant/exl3_dq.cuh"\n'
    code += between(sources / "quant/reconstruct.cu", "template <int K", "// Batched variant")
    for index, (codebook, bits) in enumerate(KINDS):
        number = ("3inst", "mcg", "mul1").index(codebook)
        code += LAUNCHER.format(index=index, whole_bits=int(bits), codebook=number, half_bit=int(2 * bits % 2))
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread", f"-I{sources}"
        subprocess.run(["g++", *flags, "-xc++", "-", "-o", f"{folder}/kernels.so"], input=code.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


@cache
def linear_class():
    """exllamav3's LinearEXL3. Its packages' __init__ files and its extension, which need CUDA, are left out."""
    root = Path(importlib.util.find_spec("exllamav3").origin).parent
    kernels = compile_kernels(root / "exllamav3_ext")

    def reconstruct(weights, trellis, bits, mcg, mul1):
        index = KINDS.index(("mcg" if mcg else "mul1" if mul1 else "3inst", bits))
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (weights, trellis))
        kernels[f"reconstruct_{index}"](*pointers, *trellis.shape[:2])

    for package in ("", ".modules", ".modules.quant", ".modules.quant.exl3_lib", ".util"):
        module = sys.modules[f"exllamav3{package}"] = types.ModuleType(f"exllamav3{package}")
        module.__path__ = [str(root.joinpath(*package.split(".")))]
    for name in ("ext", "model", "model.config", "util.backend", "util.memory", "util.progress", "util.tensor"):
        sys.modules[f"exllamav3.{name}"] = MagicMock()
    sys.modules["exllamav3.util"].profile_opt = None
    sys.modules["exllamav3.ext"].exllamav3_ext.reconstruct = reconstruct
    return importlib.import_module("exllamav3.modules.quant.exl3").LinearEXL3


def random_words(*shape):
    return torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16)


def random_linear(inputs, outputs, codebook, bits, bias=None, only_signs=False, words=None):
    """Padded to whole blocks, as exllamav3's `Linear` pads what it quantizes."""
    inputs, outputs = (count + -count % 128 for count in (inputs, outputs))
    words = random_words(inputs // 16, outputs // 16, 128) if words is None else words
    tensors = {"trellis": words[..., : int(16 * bits)].clone()}
    if only_signs:
        tensors |= {"su": random_words(inputs // 16), "sv": random_words(outputs // 16)}
    else:
        tensors |= {"suh": (torch.randn(inputs) / 12).half(), "svh": torch.randn(outputs).half()}
    if codebook != "3inst":
        tensors[codebook] = torch.tensor(1, dtype=torch.int32)
    if bias is not None:
        tensors["bias"] = torch.nn.functional.pad(bias, (0, outputs - len(bias))).half()
    return linear_class()(None, inputs, outputs, **tensors)


def exl3(folder, model_type, config, kinds):
    kinds = itertools.cycle(kinds)
    model = random_model(model_type, **config).half()

    def quantize(module, weight, bias=None):
        outputs, inputs = weight.shape
        linear = random_linear(inputs, outputs, *next(kinds), bias)
        return linear.get_tensors(module), linear.get_weight_tensor()[:inputs, :outputs].T

    def quantize_stack(name, stack):
        """gpt-oss's, which exllamav3 stores expert by expert, with gate and up apart."""
        experts, _, stacked = name.rpartition(".")
        projections = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        stored = {}
        for expert, place in itertools.product(range(len(stack)), range(len(projections))):
            own = slice(place, None, len(projections))
            bias = model.get_parameter(f"{name}_bias")[expert, own]
            parts, weight = quantize(f"{experts}.{expert}.{projections[place]}", stack[expert, :, own].T, bias)
            stack[expert, :, own] = weight.T
            stored |= parts
        return stored, stack

    def change(name, weight):
        if name.endswith("_proj_bias"):
            return {}, weight
        if name.endswith("_proj"):
            return quantize_stack(name, weight)
        if name.endswith("_proj.bias"):
            return {name: torch.nn.functional.pad(weight, (0, -len(weight) % 128)).half()}, weight
        if name.endswith(("_proj.weight", "lm_head.weight")):
            return quantize(name.removesuffix(".weight"), weight)
        return None

    return rewrite(folder, model, {"quant_method": "exl3"}, change)


def write_kinds(path):
    """A block of each kind, all from the same words: a checksum of its values, and what it makes of an input."""
    torch.manual_seed(0)
    recorded = {"words": random_words(8, 8, 128), "x": torch.randn(128)}
    for codebook, bits in KINDS:
        linear = random_linear(
            128,
            128,
            codebook,
            bits,
            only_signs=bits == 4,
            words=recorded["words"],
        )
        kind = f"{codebook} {bits}"
        tensors = linear.get_tensors(kind)
        if bits == 4:  # as early files have them
            signs = {side: (tensors.pop(f"{kind}.{side}h") < 0).view(-1, 16) for side in ("su", "sv")}
            tensors |= {f"{kind}.{side}": (each << torch.arange(16)).sum(1).short() for side, each in signs.items()}
            assert all(linear.unpack_bf(tensors[f"{kind}.{side}"]).equal(getattr(linear, f"{side}h")) for side in signs)
        del tensors[f"{kind}.trellis"]
        recorded |= tensors
        recorded[f"{kind}.crc32"] = torch.tensor(zlib.crc32(linear.get_inner_weight_tensor().numpy().tobytes()))
        recorded[f"{kind}.y"] = recorded["x"] @ linear.get_weight_tensor().float()
    save_file(recorded, path)


GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 8}
WRITERS = {
    "exl3-mixed": partial(exl3, model_type="qwen2", config={"intermediate_size": 160}, kinds=KINDS[1::5]),
    "exl3-moe": partial(exl3, model_type="qwen3_moe", config=EXPERTS, kinds=[("mul1", 2), ("mul1", 1.5), ("mul1", 2)]),
    "exl3-gpt-oss": partial(exl3, model_type="gpt_oss", config=GPT_OSS, kinds=[("mcg", 2)]),
}

if __name__ == "__main__":
    main(WRITERS)
    write_kinds(Path(__file__).with_name("exl3-kinds.safetensors"))
