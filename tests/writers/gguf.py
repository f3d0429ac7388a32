"""Writes tests/data/gguf/ with llama.cpp and Ollama. The README there has the command."""

import argparse
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.gguf import ENDS, FIXTURES, SAMPLE
from tests.writers import originals

OPTIONS = {
    "qwen2": ["--outtype", "bf16", "--fuse-qkv"],
    "qwen3_5_moe": ["--no-mtp", "--fuse-gate-up-exps"],
    "mixtral": ["--fuse-qkv"],
    "gemma4": ["--fuse-qkv"],
}
OLLAMA = "llama", "ministral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe"
WRAPPERS = {
    "ministral3": "Mistral3",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "gemma3_text": "Gemma3",
    "gemma4_text": "Gemma4",
}


def convert(source, folder, path, *options):
    """The converter knows byte-level tokenizers by a hash of their output, so it is told that ours splits as GPT-2."""
    import conversion

    arguments = ["", str(folder), "--outfile", str(path), "--model-name", "random", "--outtype", "f16", *options]
    with (
        mock.patch.object(conversion.TextModel, "get_vocab_base_pre", lambda *_: "gpt-2"),
        mock.patch.object(sys, "argv", arguments),
    ):
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def add_draft_layer(folder):
    tensors = load_file(folder / "model.safetensors")
    draft = {key.replace("model.layers.1", "mtp.layers.0"): t.clone() for key, t in tensors.items() if ".1." in key}
    norms = {f"mtp.{name}.weight": torch.ones(32) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    originals.edit(folder, {"mtp_num_hidden_layers": 1}, extra=draft | norms | {"mtp.fc.weight": torch.ones(32, 64)})


def quantize(tools, model, folder, path):
    """Gives the model the quantized weights. Converting serial numbers in their place shows where each went."""
    import gguf

    whole = folder / "whole.gguf"
    convert(tools.source, folder, whole, "--no-mtp")
    subprocess.run([tools.programs / "llama-quantize", whole, path, "Q4_K_M", "1"], check=True)
    parameters = list(model.parameters())
    weights = torch.nn.utils.parameters_to_vector(parameters)
    torch.nn.utils.vector_to_parameters(torch.arange(len(weights), dtype=torch.float32), parameters)
    for parameter in parameters:
        parameter.data = parameter.data.clone()
    model.save_pretrained(folder)
    convert(tools.source, folder, whole, "--no-mtp", "--outtype", "f32")
    numbers = {tensor.name: torch.tensor(tensor.data).flatten().long() for tensor in gguf.GGUFReader(whole).tensors}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type.name != "F32":
            weights[numbers[tensor.name]] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).flatten()
    torch.nn.utils.vector_to_parameters(weights, parameters)


def as_published(name, folder):
    """Ollama reads the configs of transformers 4, and most families only inside their vision model."""
    model_type, sizes = originals.MODELS[name]
    if name == "llama":
        rope = sizes["rope_parameters"]
        return originals.edit(folder, {"rope_theta": rope["rope_theta"], "rope_scaling": rope})

    def wrap(config):
        text = {key: value for key, value in (sizes | config).items() if key != "architectures"}
        heads = {key: text[key] for key in ("num_attention_heads", "num_key_value_heads")}
        wrapper = f"{WRAPPERS[model_type]}ForConditionalGeneration"
        return {"architectures": [wrapper], "text_config": text, "mm_tokens_per_image": 256, **heads}

    if name in ("ministral3", "gemma3"):
        tower = {"multi_modal_projector.norm.weight": torch.ones(32)}
        return originals.edit(folder, wrap, lambda key: f"language_model.{key}", tower)
    tower = {
        f"model.{'embed_vision.embedding_projection' if 'gemma' in name else 'visual.pos_embed'}.weight": torch.eye(32)
    }
    return originals.edit(folder, wrap, lambda key: key.replace("model.", "model.language_model.", 1), tower)


def as_openai_published(folder):
    """The first gpt-oss in Ollama's store was made from OpenAI's own layout."""
    tensors = load_file(folder / "model.safetensors")
    fused = {
        key.replace("model.layers", "block").replace("self_attn.q_proj", "attn.qkv"): torch.cat(
            [tensors[key.replace("q_proj", f"{part}_proj")] for part in "qkv"]
        ).bfloat16()
        for key in tensors
        if "q_proj" in key
    }
    names = {"model.layers": "block", "model.embed_tokens": "embedding", "lm_head": "unembedding"}
    names |= {"model.norm.weight": "norm.scale", "input_layernorm.weight": "attn.norm.scale"}
    names |= {"post_attention_layernorm.weight": "mlp.norm.scale", "self_attn.o_proj": "attn.out"}
    names |= {"self_attn": "attn", "router": "gate", "experts.gate_up_proj": "mlp1", "experts.down_proj": "mlp2"}
    names |= {"_blocks": "_weight.blocks", "_scales": "_weight.scales"}
    for key, tensor in tensors.items():
        if not any(f".{part}_proj" in key for part in "qkv"):
            for old, new in names.items():
                key = key.replace(old, new)
            fused[key] = tensor.bfloat16() if tensor.is_floating_point() else tensor.clone()
    save_file(fused, folder / "model.safetensors")
    rope = {"rope_theta": 500.0, "rope_scaling_factor": 16.0, "initial_context_length": 16}
    originals.edit(folder, rope | {"num_experts": 4, "experts_per_token": 2})


@contextmanager
def ollama(program):
    """Yields a function that imports a folder, and copies the blob out of the store."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        store = Path(home, "store")
        options = {"HOME": home, "OLLAMA_MODELS": store, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        options["PATH"] = os.environ["PATH"]

        def create(folder, path):
            (folder / "Modelfile").write_text("FROM .")
            subprocess.run([program, "create", "random"], cwd=folder, env=options, check=True)
            [manifest] = store.glob("manifests/*/*/random/latest")
            [layer] = (each for each in json.loads(manifest.read_bytes())["layers"] if "model" in each["mediaType"])
            shutil.copyfile(store / "blobs" / layer["digest"].replace(":", "-"), path)

        with subprocess.Popen([program, "serve"], env=options) as server:
            try:
                while subprocess.run([program, "list"], env=options, capture_output=True).returncode:
                    assert server.poll() is None
                    time.sleep(0.2)
                yield create
            finally:
                server.terminate()


@torch.no_grad()
def write(name, tools, folder, create):
    model, encode = originals.build(name, folder)
    if name == "qwen3_5":
        add_draft_layer(folder)
    if name == "qwen3_5_moe_wide":
        quantize(tools, model, folder, FIXTURES / f"{name}.gguf")
    else:
        convert(tools.source, folder, FIXTURES / f"{name}.gguf", *OPTIONS.get(name, []))
    tokens = torch.randint(4, 384, (ENDS[-1],))
    reference = {"input_ids": tokens, "logits": model(tokens[None]).logits[0, [end - 1 for end in ENDS]]}
    reference |= {"sample": torch.tensor(encode(SAMPLE))} if encode else {}
    save_file(reference, FIXTURES / f"{name}.reference.safetensors")

    if name in OLLAMA:
        as_published(name, folder)
        create(folder, FIXTURES / f"{name}.ollama")
    elif name == "gpt_oss":
        rope = originals.MODELS[name][1]["rope_parameters"]
        originals.edit(folder, {"rope_theta": rope["rope_theta"], "rope_scaling": rope, "experts_per_token": 2})
        create(folder, FIXTURES / f"{name}.ollama")
        as_openai_published(folder)
        with ollama(tools.early_ollama) as create_early:
            create_early(folder, FIXTURES / f"{name}.early-ollama")
    elif name == "qwen3":
        split = [tools.programs / "llama-gguf-split", "--split-max-tensors", "10"]
        subprocess.run([*split, FIXTURES / "qwen3.gguf", FIXTURES / "qwen3"], check=True)
        (FIXTURES / "qwen3.gguf").unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--source", "--programs", "--ollama", "--early-ollama"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("names", nargs="*", default=originals.MODELS)
    tools = parser.parse_args()
    sys.path[:0] = [str(tools.source), str(tools.source / "gguf-py")]
    with ollama(tools.ollama) as create, tempfile.TemporaryDirectory() as scratch:
        for name in tools.names:
            write(name, tools, Path(scratch, name), create)


if __name__ == "__main__":
    main()
