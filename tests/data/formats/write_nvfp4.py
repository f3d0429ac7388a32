"""Writes the NVFP4 folders beside this file. Name those to write: `python write_nvfp4.py nvfp4-compressed`."""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from write import EXPERTS, TOKENS, loaded, main, random_model, rewrite


def with_unlike_matrices(model):
    """So that each matrix, and each expert, has a global scale that is far from the others'."""
    for name, parameter in model.named_parameters():
        if "proj" in name:
            parameter *= 0.5 + torch.rand(*parameter.shape[:-2], 1, 1) if parameter.dim() > 1 else 1
    return model


def compressed_tensors(folder, model_type, config):
    from compressed_tensors.compressors import NVFP4PackedCompressor as Packed
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme("NVFP4", ["Linear"])

    def change(name, weight):
        if not name.endswith(("_proj.weight", "embed_tokens.weight")):
            return None
        global_scale = generate_gparam(weight.min(), weight.max())
        low, high = weight.unflatten(1, (-1, 16)).aminmax(dim=2)
        scales, _ = calculate_qparams(low, high, scheme.weights, global_scale)
        parts = Packed.compress({"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}, scheme)
        # As `Packed.decompress` does it, but in float32.
        values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
        decoded = dequantize(values, parts["weight_scale"].float(), args=scheme.weights, global_scale=global_scale)
        parts["input_global_scale"] = torch.ones(1)
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, decoded

    stated = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
    stated["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return rewrite(folder, with_unlike_matrices(random_model(model_type, **config)), stated, change)


def decode_modelopt(tensors, name):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    is_stack = not name.endswith(".weight")  # gpt-oss's, which is transposed
    prefix = f"{name}_weight" if is_stack else name
    weight, scales = tensors[name], tensors.pop(f"{prefix}_scale")
    if weight.dtype == torch.float8_e4m3fn:
        if scales.dtype == torch.uint8:
            return MXFP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scales)
        return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scales.reshape(-1, 1))
    if is_stack:
        weight, scales = weight.mT.contiguous(), scales.mT.contiguous()
    packed = NVFP4QTensor((*weight.shape[:-1], 2 * weight.shape[-1]), torch.float32, weight)
    decoded = packed.dequantize(scale=scales, double_scale=tensors.pop(f"{prefix}_scale_2"), block_sizes={-1: 16})
    return decoded.mT if is_stack else decoded


def modelopt(folder, model_type, config, presets=()):
    """`presets` names other formats for some modules."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    for module, preset in presets:
        for entry in getattr(mtq, preset)["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                recipe["quant_cfg"].append(entry | {"quantizer_name": f"*{module}{entry['quantizer_name']}"})
    model = with_unlike_matrices(random_model(model_type, **config))
    with tempfile.TemporaryDirectory() as scratch:
        reference = Path(scratch)
        model.save_pretrained(reference)
        model = loaded(reference).bfloat16()
        export_hf_checkpoint(mtq.quantize(model, recipe, lambda model: model(TOKENS[None])), export_dir=folder)
        tensors = load_file(folder / "model.safetensors")
        decoded = load_file(reference / "model.safetensors")
        for name, original in decoded.items():
            if tensors[name].element_size() == 1:
                decoded[name] = decode_modelopt(tensors, name).contiguous()
                assert (decoded[name] - original).norm() < 0.15 * original.norm(), name
        (reference / "model.safetensors").unlink()
        save_file(decoded, reference / "model.safetensors", {"format": "pt"})
        return loaded(reference)


def convert_to_gguf(llama_cpp, folder):
    here = Path(__file__).resolve()
    sys.path[:0] = map(str, [here.parents[3], llama_cpp, llama_cpp / "gguf-py"])
    from tests.writers.gguf import convert

    with tempfile.TemporaryDirectory() as scratch:
        with_tokenizer = shutil.copytree(folder, Path(scratch, "model"))
        for path in (here.parents[1] / "tiny-fp16").glob("tokenizer*"):
            shutil.copy(path, with_tokenizer)
        convert(llama_cpp, with_tokenizer, folder.with_suffix(".gguf"), "--outtype", "bf16")


GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2, "sliding_window": 8}
AS_IN_GGUF = {"vocab_size": 384, "norm_topk_prob": True}  # for a tokenizer, and as llama.cpp routes
PRESETS = [
    ("q_proj", "FP8_DEFAULT_CFG"),
    ("k_proj", "FP8_DEFAULT_CFG"),
    ("v_proj", "FP8_DEFAULT_CFG"),
    ("0.self_attn.o_proj", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    ("1.self_attn.o_proj", "MXFP8_DEFAULT_CFG"),
    ("1.mlp.down_proj", "W4A16_NVFP4_CFG"),
]
WRITERS = {
    "nvfp4-compressed": partial(compressed_tensors, model_type="llama", config={}),
    "nvfp4-compressed-moe": partial(compressed_tensors, model_type="qwen3_moe", config=EXPERTS),
    "nvfp4-modelopt-mixed": partial(modelopt, model_type="llama", config={"num_hidden_layers": 2}, presets=PRESETS),
    "nvfp4-modelopt-moe": partial(modelopt, model_type="qwen3_moe", config=EXPERTS | AS_IN_GGUF),
    "nvfp4-modelopt-gpt-oss": partial(modelopt, model_type="gpt_oss", config=GPT_OSS),
}

if __name__ == "__main__":
    if sys.argv[1] == "--gguf":
        convert_to_gguf(Path(sys.argv[2]), Path(__file__).with_name("nvfp4-modelopt-moe"))
    else:
        main(WRITERS)
