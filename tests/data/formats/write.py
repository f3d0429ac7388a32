"""Writes the folders beside this file. Name those to write: `python write.py bitsandbytes-nf4`. See README.md."""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 32}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "num_position_embeddings": 4}
TOKENS = torch.randint(3, 64, (24,), generator=torch.Generator().manual_seed(0))


def auto(config):
    wrapped = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def random_model(model_type, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **config if "text_config" in config else TEXT | config)
    model = auto(config).from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.normal_(std=0.12)
    return model.bfloat16().eval()


def loaded(folder, **options):
    return auto(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32, **options)


def rewrite(folder, model, quantization, change, **saving):
    """`change` takes a tensor's name and values. It returns what is stored and what that decodes to, or None."""
    with tempfile.TemporaryDirectory() as reference:
        for each in (folder, reference):
            model.save_pretrained(each, **saving)
        stored, decoded = (load_file(folder / "model.safetensors") for _ in range(2))
        for name in list(stored):
            if changed := change(name, stored[name].float()):
                del stored[name]
                stored |= changed[0]
                decoded[name] = changed[1]
        for each, tensors in ((folder, stored), (Path(reference), decoded)):
            tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
            (each / "model.safetensors").unlink()
            save_file(tensors, each / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return loaded(reference)


def calibrate(weight, arguments):
    """Scales and zero points, from each group's extremes."""
    from compressed_tensors.quantization.utils import calculate_qparams

    outputs, inputs = weight.shape
    shapes = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, arguments.group_size)}
    block = shapes.get(arguments.strategy, arguments.block_structure)
    low, high = (sign * torch.max_pool2d(sign * weight[None].float(), block, ceil_mode=True)[0] for sign in (-1, 1))
    return calculate_qparams(low, high, arguments)


def compressed_mixed(folder):
    """Each of the 14 matrices has a scheme of its own."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    def preset(name, **changes):
        scheme = preset_name_to_scheme(name, []).model_dump()
        return scheme | {"weights": scheme["weights"] | changes}

    groups = {"strategy": "group", "group_size": 32}
    schemes = [
        preset("W4A16", **groups),
        preset("W4A16_ASYM", strategy="channel", group_size=None),
        preset("W8A16", strategy="channel", group_size=None),
        preset("W8A16", symmetric=False, **groups),
        preset("W4A16_ASYM", num_bits=3, **groups),
        preset("W4A16", num_bits=6, **groups),
        preset("W4A16_ASYM", group_size=16),
        preset("W8A8"),
        preset("W8A8", symmetric=False),
        preset("FP8"),
        preset("FP8_DYNAMIC"),
        preset("FP8_BLOCK", block_structure=[64, 64]),
        preset("MXFP4A16"),
        preset("MXFP8A16"),
    ]
    model = random_model("llama", num_hidden_layers=2).float()
    layers = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    named = {
        f"group_{i}": each | {"targets": [name]} for i, (name, each) in enumerate(zip(layers, schemes, strict=True))
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=named))
    for layer in layers.values():
        scales, zeros = calibrate(layer.weight, layer.quantization_scheme.weights)
        layer.weight_scale.data = scales.reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    reference = random_model("llama", num_hidden_layers=2).float()  # which leaves activations as they are
    for name, layer in layers.items():
        reference.get_submodule(name).weight.copy_(layer.weight)
    return reference


def packed_config(arguments):
    group = {"targets": ["Linear"], "weights": arguments.model_dump(mode="json", exclude={"zp_dtype"})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}


def compressed_experts(folder):
    """Every matrix of the language model, down to the routers and the shared expert's gate of one output."""
    from compressed_tensors.compressors import PackedQuantizationCompressor as Packed
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=[], weights=QuantizationArgs(num_bits=4, group_size=32, symmetric=False))

    def change(name, weight):
        if weight.dim() != 2 or "visual" in name:
            return None
        scales, zeros = calibrate(weight, scheme.weights)
        parts = Packed.compress(
            {"weight": weight, "weight_scale": scales.bfloat16(), "weight_zero_point": zeros}, scheme
        )
        decoded = Packed.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, decoded

    model = random_model("qwen3_5_moe", text_config=TEXT | EXPERTS | HYBRID, vision_config=QWEN_VISION)
    return rewrite(folder, model, packed_config(scheme.weights), change)


def compressed_act_order(folder):
    """Needs compressed-tensors 0.12, since later versions write no weight_g_idx."""
    from compressed_tensors.compressors import PackedQuantizationCompressor as Packed
    from compressed_tensors.quantization import QuantizationArgs

    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")

    def change(name, weight):
        if not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight", "gate.weight")):
            return None
        order = torch.randperm(weight.shape[1])
        scales, zeros = calibrate(weight[:, order], arguments)
        parts = {"weight_scale": scales, "weight_g_idx": (order.argsort() // 32).int()}
        parts |= Packed().compress_weight(weight, scales, arguments, zeros, parts["weight_g_idx"])
        decoded = Packed().decompress_weight(parts, arguments)
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, decoded

    return rewrite(folder, random_model("mixtral", num_local_experts=3), packed_config(arguments), change)


def fp8(folder, model_type, config, block, **saving):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    scheme = "dynamic" if block else "static"
    quantization = transformers.FineGrainedFP8Config(activation_scheme=scheme, weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=quantization)

    def change(name, weight):
        if not name.removesuffix(".weight").endswith("_proj") or "vision" in name:
            return None
        (_, values), (scale_name, scales) = Fp8Quantize(quantizer).convert({name: weight}).items()
        stored = {name: values, scale_name: scales if block else scales.squeeze().bfloat16()}  # as Ministral 3 has it
        if not block:
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        parts = {"weight": values, "weight_scale_inv": stored[scale_name].float()}
        return stored, Fp8Dequantize(quantizer).convert(parts)["weight"]

    return rewrite(folder, random_model(model_type, **config), quantization.to_dict(), change, **saving)


def mxfp4(folder):
    """Every byte is a valid pair of weights, so random ones stand in for a quantizer that needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def change(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 124, shape).byte()
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    model = random_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, num_hidden_layers=2, sliding_window=8)
    return rewrite(folder, model, {"quant_method": "mxfp4"}, change)


def bitsandbytes(folder, **options):
    """Rows of 96 inputs, so that a block of 64 continues in the next row."""
    import bitsandbytes as bnb

    reference = random_model("llama").float()
    with tempfile.TemporaryDirectory() as source:
        reference.save_pretrained(source)
        model = loaded(source, quantization_config=transformers.BitsAndBytesConfig(**options), device_map="cpu")
        model.save_pretrained(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            state = layer.weight.quant_state
            shape, state.shape = state.shape, (1, state.shape.numel())  # its CPU kernel ends blocks at a row's end
            reference.get_submodule(name).weight.copy_(bnb.functional.dequantize_4bit(layer.weight, state).view(shape))
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            reference.get_submodule(name).weight.copy_(
                bnb.functional.int8_vectorwise_dequant(layer.weight, layer.weight.SCB)
            )
    return reference


def bitsandbytes_experts(folder):
    import bitsandbytes as bnb

    def change(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        packed, state = bnb.functional.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
        parts = {f"{name}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        return parts | {name: packed}, bnb.functional.dequantize_4bit(packed, state)

    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return rewrite(folder, random_model("qwen3_moe", **EXPERTS), quantization, change)


def auto_round(folder, packing, **options):
    """Its `fake` format holds the same weights, unpacked."""
    from auto_round import AutoRound

    options |= {"iters": 0, "group_size": 32, "disable_opt_rtn": True, "disable_model_free": True}
    with tempfile.TemporaryDirectory() as scratch:
        source, written = Path(scratch, "source"), []
        random_model("qwen3_moe", **EXPERTS).half().save_pretrained(source)
        transformers.AutoTokenizer.from_pretrained(Path(__file__).parents[1] / "tiny-fp16").save_pretrained(source)
        for each in (packing, "fake"):
            AutoRound(str(source), **options).quantize_and_save(f"{scratch}/{len(written)}", format=each)
            written += [path.parent for path in Path(scratch, str(len(written))).rglob("config.json")]
        shutil.copytree(written[0], folder, ignore=shutil.ignore_patterns("token*", "*.jinja", "quantization_*"))
        shutil.copy(source / "config.json", written[1])
        return loaded(written[1])


MINISTRAL = {"text_config": TEXT | {"model_type": "ministral3"}, "vision_config": VISION, "tie_word_embeddings": False}
WRITERS = {
    "auto-round-awq-experts": partial(auto_round, packing="auto_round:auto_awq", sym=False),
    "auto-round-gptq-experts": partial(auto_round, packing="auto_round"),
    "auto-round-2-bits": partial(auto_round, packing="auto_round", sym=False, bits=2),
    "bitsandbytes-experts": bitsandbytes_experts,
    "bitsandbytes-fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16"),
    "bitsandbytes-int8": partial(bitsandbytes, load_in_8bit=True),
    "bitsandbytes-nf4": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "compressed-act-order": compressed_act_order,
    "compressed-experts": compressed_experts,
    "compressed-mixed": compressed_mixed,
    "fp8-experts": partial(fp8, model_type="qwen3_moe", config=EXPERTS, block=(32, 32)),
    "fp8-ministral": partial(fp8, model_type="mistral3", config=MINISTRAL, block=None),
    "fp8-stacked": partial(fp8, model_type="qwen3_moe", config=EXPERTS, block=(32, 32), save_original_format=False),
    "mxfp4-gpt-oss": mxfp4,
}


def main(writers):
    torch.set_grad_enabled(False)
    for name in sys.argv[1:]:
        folder = Path(__file__).parent / name
        shutil.rmtree(folder, ignore_errors=True)
        logits = writers[name](folder)(TOKENS[None]).logits[0].float()
        (folder / "generation_config.json").unlink(missing_ok=True)
        save_file({"input_ids": TOKENS, "logits": logits}, folder.with_name(f"{name}.reference.safetensors"))


if __name__ == "__main__":
    main(WRITERS)
