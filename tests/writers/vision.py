"""Writes tests/data/vision/ with llama.cpp's converter and Ollama. The README there has the command."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.support import families
from tests.support.gguf import rewrite
from tests.support.vision import VOCABULARY, vision_model
from tests.support.vision_reference import CONVERTED, SHOWN, Reference
from tests.writers import originals
from tests.writers.families import transpose_experts
from tests.writers.gguf import convert, ollama

# The case of `vision_model`, the decoder among `originals`, and changes to the tower.
MODELS = {
    "qwen3_5": ("qwen3_5", "qwen3_5", {"out_hidden_size": 32}),
    "gemma3": ("gemma3", "gemma3", {}),
    "gemma4": ("gemma4 with layer inputs", "gemma4", {}),
    "gemma4_moe": ("gemma4 both ways", "gemma4_moe", {}),
    "mistral3": ("mistral3", "ministral3", {"hidden_act": "silu", "num_hidden_layers": 3}),  # or mm.2 has no name
    "idefics3": ("idefics3", "mistral", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", None, {}),  # with the decoder of its case
    "muse_glimmer": ("muse_glimmer", None, {}),
}
WITHOUT_OLLAMA = "idefics3", "qwen3_vl_moe", "muse_glimmer"
BYTE_LEVEL = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2"}


def write(name, source, folder, create):
    import conversion

    case, decoder, tower = MODELS[name]
    model_type, sizes = originals.MODELS[decoder] if decoder else families.MORE_CASES[case]
    sizes = (originals.SIZES if decoder else families.SIZES) | sizes | {"vocab_size": VOCABULARY}
    model = vision_model(folder, case, (model_type, sizes), **tower)
    reference = Reference(model, folder)
    # The converter cuts Gemma's embeddings to the tokenizer's size.
    reference.tokenizer.add_special_tokens([f"<{n}>" for n in range(reference.tokenizer.get_vocab_size(), VOCABULARY)])
    reference.tokenizer.save(str(folder / "tokenizer.json"))
    if name.startswith("qwen"):  # no file records the sizes, so they are the published ones in tokens
        reference.processor.size = type(reference.processor.size)(shortest_edge=64 * 64, longest_edge=2048 * 64)
    recorded = {"prompt": torch.tensor(reference.prepare(SHOWN)[0]), "logprobs": reference.logprobs(SHOWN, [0])}
    save_file(recorded, CONVERTED / f"{name}.reference.safetensors")

    def as_published(config):
        """With the keys of transformers 4, which the converters read."""
        heads = {key: sizes[key] for key in ("num_attention_heads", "num_key_value_heads")}
        named = {"architectures": ["LlamaForCausalLM"]} if name == "idefics3" else {}
        return config | heads | {"text_config": sizes | config["text_config"] | named}

    level = "vision_tower.vision_model." if name == "gemma3" else "vision_tower."
    originals.edit(folder, as_published, lambda key: key.replace("vision_tower.", level))
    if name == "qwen3_vl_moe":
        transpose_experts(model, folder)
    out = CONVERTED / name
    out.mkdir(exist_ok=True)
    architecture = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    kind = conversion.get_model_class({"idefics3": "LlamaForCausalLM"}.get(name, architecture))
    with mock.patch.object(kind, "set_vocab", conversion.TextModel._set_vocab_gpt2):
        convert(source, folder, out / "model.gguf", *["--no-mtp"] * (name == "qwen3_5"))
    convert(source, folder, out / "mmproj.gguf", "--mmproj")
    if name not in WITHOUT_OLLAMA:
        blob = CONVERTED / f"{name}.ollama"
        create(folder, blob)
    if name.startswith("gemma4"):
        rewrite(shutil.move(blob, folder), blob, BYTE_LEVEL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--source", "--ollama"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("names", nargs="*", default=MODELS)
    tools = parser.parse_args()
    sys.path[:0] = [str(tools.source), str(tools.source / "gguf-py")]
    with ollama(tools.ollama) as create, tempfile.TemporaryDirectory() as scratch:
        for name in tools.names:
            write(name, tools.source, Path(scratch, name), create)


if __name__ == "__main__":
    main()
