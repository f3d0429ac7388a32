"""Writes a model's text part with a LoRA adapter merged in, in 16 bits. It runs on the host, a shard at a time."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.checkpoint.source import Source, open_source
from batching.finetune.training.meta_model import build_meta_model, open_checkpoint
from batching.finetune.training.saving import save_tensors
from batching.models import has_interleaved_experts, read_decoder_config
from batching.ops.quantized import Matrix

_SHARD_BYTES = 1 << 31


def write_merged(base: Path, adapter: Path, folder: Path, end_tokens: Collection[int]) -> None:
    source = open_source(base)
    checkpoint = open_checkpoint(source)
    decoder_config = read_decoder_config(source.config)
    assert decoder_config
    # bfloat16 would round dequantized weights once more, and visibly.
    is_plain_bfloat16 = decoder_config.stored_dtype == "bfloat16" and not checkpoint.formats
    dtype = torch.bfloat16 if is_plain_bfloat16 else torch.float16

    model = build_meta_model(source.config, text_only=True)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    is_tied = "lm_head.weight" not in checkpoint
    if is_tied:
        del shapes["lm_head.weight"]
    model.config.tie_word_embeddings = is_tied
    model.config.dtype = torch.bfloat16 if decoder_config.overflows_float16 else dtype
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)

    tensors = _merged_tensors(checkpoint, adapter, shapes, dtype, interleaved=has_interleaved_experts(source.config))
    _write_shards(tensors, folder)
    _write_tokenizer(source, folder)
    generation_config = {"eos_token_id": sorted(end_tokens)}
    if suppressed := source.generation_config.get("suppress_tokens"):
        generation_config["suppress_tokens"] = suppressed
    _write_json(folder / "generation_config.json", generation_config)


def _merged_tensors(
    checkpoint: Checkpoint, adapter: Path, shapes: dict[str, torch.Size], dtype: torch.dtype, interleaved: bool
) -> Iterator[tuple[str, Tensor]]:
    lora_config = json.loads((adapter / "adapter_config.json").read_bytes())
    scaling = lora_config["lora_alpha"] / lora_config["r"]
    saved = load_file(adapter / "adapter_model.safetensors")
    lora = {re.sub(r"^.*?\.layers\.", "model.layers.", name): tensor for name, tensor in saved.items()}
    for name, shape in shapes.items():
        if ".experts." in name:
            tensor = _read_experts(checkpoint, name, shape, interleaved)
        else:
            tensor = checkpoint.read(name, *shape).float()
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in lora:
            tensor += lora[f"{module}.lora_B.weight"] @ lora[f"{module}.lora_A.weight"] * scaling
        yield name, tensor.to(dtype).contiguous()


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        number = len(set(weight_map.values())) + 1
        file_name = f"model-{number:05}.safetensors"
        save_tensors(shard, folder / file_name, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file_name))
        shard.clear()

    for name, tensor in tensors:
        shard[name] = tensor
        if sum(held.nbytes for held in shard.values()) > _SHARD_BYTES:
            flush()
    if shard:
        flush()
    _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _write_tokenizer(source: Source, folder: Path) -> None:
    source.tokenizer().save(str(folder / "tokenizer.json"))
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **source.tokenizer_config}
    if templates := source.chat_templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    _write_json(folder / "tokenizer_config.json", config)


def _write_json(path: Path, contents: object) -> None:
    path.write_text(json.dumps(contents, indent=2), encoding="utf-8")


def _read_experts(checkpoint: Checkpoint, name: str, shape: torch.Size, interleaved: bool) -> Tensor:
    """Stacks an MoE layer's weights or biases as transformers does.

    That is [experts, outputs, inputs], or the transpose of each expert where gate and up are `interleaved`.
    """
    stem = name.removesuffix("_bias")
    projections = [stem.replace("gate_up", part) for part in ("gate", "up")] if "gate_up" in stem else [stem]
    experts = shape[0]
    fused_outputs = shape[-1] if interleaved else shape[1]
    outputs = fused_outputs // len(projections)
    parts = []
    for projection in projections:
        if name.endswith("_bias"):
            parts.append(checkpoint.read(f"{projection}.bias", experts, outputs).float())
        else:
            inputs = shape[1] if interleaved else shape[2]
            matrices = checkpoint.experts(projection, experts, inputs, outputs)(torch.device("cpu"))
            dequantized = torch.cat([_dequantize(matrix) for matrix in matrices])
            parts.append(dequantized.view(experts, outputs, inputs))
    if interleaved:
        return torch.stack(parts, dim=2).flatten(1, 2).movedim(1, -1)
    return torch.cat(parts, dim=1)


def _dequantize(matrix: Matrix) -> Tensor:
    """Returns [outputs, inputs], with the inputs in their original order."""
    if isinstance(matrix, Tensor):
        return matrix.float()
    weights = matrix.dequantize()
    if matrix.order is not None:
        weights = weights[matrix.order.argsort()]
    return weights.T
