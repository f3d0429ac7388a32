"""Writes a model's text part with an adapter added, in 16 bits. It runs on the host, a shard at a time."""

import json
import re
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.source import open_source
from batching.finetune.training.meta_model import meta_network, open_checkpoint
from batching.finetune.training.saving import save_tensors
from batching.models import read_config
from batching.ops.quantized import Matrix

_SHARD_BYTES = 1 << 31


def write_merged(base: Path, adapter: Path, folder: Path, end_tokens: Collection[int]) -> None:
    source, lora = open_source(base), json.loads((adapter / "adapter_config.json").read_bytes())
    checkpoint, network = open_checkpoint(source), meta_network(source.config, text_only=True)
    described = read_config(source.config)
    assert described
    # bfloat16 would round widened weights once more, and visibly.
    dtype = torch.bfloat16 if described.stored_dtype == "bfloat16" and not checkpoint.formats else torch.float16
    saved = load_file(adapter / "adapter_model.safetensors")
    factors = {re.sub(r"^.*?\.layers\.", "model.layers.", name): tensor for name, tensor in saved.items()}
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if "lm_head.weight" not in checkpoint:
        del shapes["lm_head.weight"]
    network.config.tie_word_embeddings = "lm_head.weight" not in shapes
    network.config.dtype = torch.bfloat16 if described.overflows_float16 else dtype
    network.config.architectures = [type(network).__name__]
    network.config.save_pretrained(folder)

    shard, homes = dict[str, Tensor](), dict[str, str]()
    for place, (name, shape) in enumerate(shapes.items(), 1):
        if ".experts." in name:
            tensor = _experts(checkpoint, name, shape, interleaved=network.config.model_type == "gpt_oss")
        else:
            tensor = checkpoint.read(name, *shape).float()
        if (first := factors.get(re.sub("weight$", "lora_A.weight", name))) is not None:
            tensor += factors[re.sub("weight$", "lora_B.weight", name)] @ first * (lora["lora_alpha"] / lora["r"])
        shard[name] = tensor.to(dtype).contiguous()
        if place == len(shapes) or sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            file = f"model-{len(set(homes.values())) + 1:05}.safetensors"
            save_tensors(shard, folder / file, {"format": "pt"})
            shard, homes = {}, homes | dict.fromkeys(shard, file)

    source.tokenizer().save(str(folder / "tokenizer.json"))
    templates = [{"name": name, "template": text} for name, text in source.chat_templates.items()]
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", **source.tokenizer_config}
    generation = {"eos_token_id": sorted(end_tokens)}
    if suppressed := source.generation_config.get("suppress_tokens"):
        generation["suppress_tokens"] = suppressed
    for file, contents in {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": homes},
        "tokenizer_config.json": tokenizer | ({"chat_template": templates} if templates else {}),
        "generation_config.json": generation,
    }.items():
        (folder / file).write_text(json.dumps(contents, indent=2), encoding="utf-8")


def _experts(checkpoint: Checkpoint, name: str, shape: torch.Size, interleaved: bool) -> Tensor:
    """As transformers stacks them: [experts, outputs, inputs], but gpt-oss's transposed, with gate and up in turns."""
    stack = name.removesuffix("_bias")
    names = [stack.replace("gate_up", part) for part in ("gate", "up")] if "gate_up" in stack else [stack]
    count, outputs = shape[0], shape[-1 if interleaved else 1] // len(names)
    if stack != name:
        parts = [checkpoint.read(f"{each}.bias", count, outputs).float() for each in names]
    else:
        inputs, host = shape[1 if interleaved else 2], torch.device("cpu")
        stored = (checkpoint.experts(each, count, inputs, outputs)(host) for each in names)
        parts = [torch.cat(list(map(_dequantized, pieces))).view(count, outputs, inputs) for pieces in stored]
    return torch.stack(parts, dim=2).flatten(1, 2).movedim(1, -1) if interleaved else torch.cat(parts, dim=1)


def _dequantized(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.float()
    return matrix.dequantize()[slice(None) if matrix.order is None else matrix.order.argsort()].T
