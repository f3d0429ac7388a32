"""The models in tests/data, and ways to make edited copies of them."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from batching.registry.store import canonical, editing

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "tests" / "data"
TINY = MODELS / "tiny-fp16"
QUANTIZED = ["tiny-exl2-low", "tiny-exl2-high", "tiny-gptq", "tiny-awq", "tiny-compressed-tensors"]
ANSWERS = json.loads((MODELS / "answers.json").read_bytes())
SAID = {question: answer.rpartition("</think>\n\n")[2] for question, answer in ANSWERS.items()}  # as `content`
COUNT = "Count to twelve."
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def variant(folder, source=TINY, **changes):
    """A copy of a model, with keys merged into its JSON files, which are named without the suffix."""
    shutil.copytree(source, folder)
    for name, keys in changes.items():
        path = folder / f"{name}.json"
        stated = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(stated | keys))
    return folder


def edit_weights(folder, edit):
    [path] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return folder


def register(path, name, entry):
    with editing(path) as entries:
        entries[canonical(name)] = entry


def recorded(name):
    return load_file(MODELS / f"{name}.reference.safetensors")
