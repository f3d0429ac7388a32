"""Writes random draft heads for models in tests/data/gguf, with llama.cpp. The README in drafts/ has the command."""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import drafts
from tests.writers import originals
from tests.writers.gguf import convert
from tests.writers.mtp import use_converter


def write_mtp_head(name, source, folder, path):
    model, _ = originals.build(name, folder)
    head = drafts.random_mtp_head(model)
    drafts.save_with_head(model, head, folder)
    convert(source, folder, path, "--mtp", "--fuse-gate-up-exps")
    return drafts.reference_mtp_logits(model, head)


def write_assistant(name, source, folder, path):
    model, _ = originals.build(name, folder)
    assistant = drafts.random_assistant(model)
    assistant.save_pretrained(folder / "assistant")
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, folder / "assistant")
    convert(source, folder / "assistant", path)
    return drafts.reference_assistant_logits(model, assistant)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True)
    source = parser.parse_args().source
    use_converter(source)
    writers = {"qwen3_5_moe": write_mtp_head, "gemma4": write_assistant, "gemma4_moe": write_assistant}
    logits = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, write in writers.items():
            logits[name] = write(name, source, Path(scratch, name), drafts.DRAFTS / f"mtp-{name}.gguf").contiguous()
    save_file(logits, drafts.DRAFTS / "logits.safetensors")


if __name__ == "__main__":
    main()
