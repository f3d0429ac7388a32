"""Models that are large enough for padding not to count, in every format. Their weights do not matter."""

import dataclasses
import json

import torch
from safetensors.torch import load_file, save_file

from benchmarks import random_gguf, random_model
from tests.support.files import variant

HIDDEN, WIDE, TOKENS = 256, 2048, 2048


def gguf_model(path, type_name, shape="8b", **changes):
    sizes = {"layers": 2, "hidden": HIDDEN, "feed_forward": WIDE, "heads": 2, "kv_heads": 1, "vocabulary": TOKENS}
    chosen = dataclasses.replace(random_gguf.SHAPES[shape], usual_type=type_name, **sizes | changes)
    random_gguf.write(path, chosen, sparse=True)
    return path


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def gptq(bits, group, symmetric=True):
    def tensors(outputs, inputs):
        zeros = words(inputs // group, outputs * bits // 32) + {4: 0x77777777, 8: 0x7F7F7F7F}.get(bits, 0) * symmetric
        scales = torch.ones(inputs // group, outputs).half()
        return {"qweight": words(inputs * bits // 32, outputs), "qzeros": zeros, "scales": scales}

    return {"quant_method": "gptq", "bits": bits, "sym": symmetric}, tensors


def awq(outputs, inputs):
    scales = torch.ones(inputs // 32, outputs).half()
    return {"qweight": words(inputs, outputs // 8), "qzeros": words(inputs // 32, outputs // 8), "scales": scales}


def exl2(outputs, inputs):
    return random_model.exl2(torch.arange(inputs), outputs, 4)


def packed(outputs, inputs):
    grid = {"weight_scale": torch.ones(outputs, inputs // 32), "weight_zero_point": words(outputs // 8, inputs // 32)}
    return {"weight_packed": words(outputs, inputs // 8), **grid}


def mxfp4(outputs, inputs):
    exponents = torch.full((outputs, inputs // 32), 120, dtype=torch.uint8)
    return {"weight_packed": words(outputs, inputs // 8).view(torch.uint8), "weight_scale": exponents}


def nvfp4(outputs, inputs):
    scales = torch.ones(outputs, inputs // 16).to(torch.float8_e4m3fn)
    weight = words(outputs, inputs // 8).view(torch.uint8)
    return {"weight": weight, "weight_scale": scales, "weight_scale_2": torch.tensor(1.0)}


def exl3(outputs, inputs):
    trellis = torch.zeros(inputs // 16, outputs // 16, 56, dtype=torch.int16)
    return {"trellis": trellis, "suh": torch.ones(inputs).half(), "svh": torch.ones(outputs).half()}


def fp8(outputs, inputs):
    weight = words(outputs, inputs // 4).view(torch.float8_e4m3fn)
    return {"weight": weight, "weight_scale_inv": torch.ones(-(-outputs // 128), inputs // 128)}


def int8(outputs, inputs):
    return {"weight": words(outputs, inputs // 4).view(torch.int8), "weight_scale": torch.ones(outputs, 1)}


def bitsandbytes_8(outputs, inputs):
    return {"weight": words(outputs, inputs // 4).view(torch.int8), "SCB": torch.ones(outputs)}


def nf4(outputs, inputs):
    state = json.dumps({"shape": [outputs, inputs], "blocksize": 64}).encode()
    return {
        "weight": torch.zeros(outputs * inputs // 2, 1, dtype=torch.uint8),
        "weight.absmax": torch.ones(outputs * inputs // 64),
        "weight.quant_map": torch.linspace(-1, 1, 16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }


# Each is a quantization_config, and the tensors of a matrix.
FORMATS = {
    "GPTQ": gptq(4, 128),
    "GPTQ of 8 bits": gptq(8, 32),
    "GPTQ of 3 bits, asymmetric": gptq(3, 32, symmetric=False),
    "AWQ": ({"quant_method": "awq"}, awq),
    "EXL2": ({"quant_method": "exl2"}, exl2),
    "compressed-tensors": ({"quant_method": "compressed-tensors"}, packed),
    "int8": ({"quant_method": "compressed-tensors"}, int8),
    "MXFP4": ({"quant_method": "mxfp4"}, mxfp4),
    "NVFP4": ({"quant_algo": "NVFP4"}, nvfp4),
    "EXL3": ({"quant_method": "exl3"}, exl3),
    "FP8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8),
    "NF4": ({"quant_method": "bitsandbytes"}, nf4),
    "LLM.int8": ({"quant_method": "bitsandbytes"}, bitsandbytes_8),
}


def quantized(folder, plain, format):
    """A copy of a 16-bit model, with each projection and each stack of experts in that format."""
    stated, make = FORMATS[format]
    variant(folder, plain, config={"quantization_config": stated})
    tensors = {}
    for name, tensor in load_file(plain / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            tensors |= {f"{name.removesuffix('.weight')}.{part}": each for part, each in make(*tensor.shape).items()}
        elif name.endswith("_proj"):  # gpt-oss's, as [experts, inputs, outputs]
            count, inputs, outputs = tensor.shape
            stack = make(count * outputs, inputs)
            tensors[f"{name}_blocks"] = stack["weight_packed"].view(count, outputs, -1, 16)
            tensors[f"{name}_scales"] = stack["weight_scale"].view(count, outputs, -1)
        else:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    return folder
