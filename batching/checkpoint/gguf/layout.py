"""Undoes what converters to GGUF fuse, reorder and fold in.

Blocks run along the inputs, so outputs can be picked and reordered without decoding anything.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from batching.checkpoint.gguf.header import GgufTensor

_PAIRED_ROPE = "llama", "mistral", "mixtral", "ministral3", "smollm3"
_NORMS_PLUS_ONE = "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"


@dataclass(frozen=True, slots=True)
class View:
    """One of transformers' tensors, within a stored one."""

    stored: GgufTensor
    axis: int  # of the outputs: the last but one of a matrix, the last of a bias
    outputs: Tensor | None = None  # output i is stored output outputs[i]
    order: Tensor | None = None  # stored input i is input order[i]
    restore: Callable[[Tensor], Tensor] = lambda tensor: tensor  # for small tensors

    @property
    def count(self) -> int:
        return self.stored.shape[self.axis] if self.outputs is None else len(self.outputs)

    def reorder(self, places: Tensor) -> "View":
        if len(places) != self.count:
            raise ValueError(f"{self.count} outputs, but the header implies {len(places)}")
        return replace(self, outputs=places if self.outputs is None else self.outputs[places])


def views_of(name: str, stored: GgufTensor, config: dict[str, Any]) -> Iterator[tuple[str, View]]:
    """Raises ValueError where the tensor's shape and the config disagree."""
    whole = View(stored, -2 if name.endswith(".weight") and len(stored.shape) > 1 else -1)
    for part, view in _split(name, whole, config):
        yield part, _restore(part, view, config)


def _split(name: str, whole: View, config: dict[str, Any]) -> Iterator[tuple[str, View]]:
    fused = re.fullmatch(r"(model\.layers\.(\d+)\..*?)([a-z]+(?:\+[a-z]+)+)(\.\w+)", name)
    if not fused:
        yield name, whole
        return
    block, layer, parts, suffix = fused.groups()
    outputs, pattern = torch.arange(whole.count, device="cpu"), "in_proj_{}" if "linear_attn" in block else "{}_proj"
    if parts == "q+k+v":
        is_global = "global_head_dim" in config and config["layer_types"][int(layer)] == "full_attention"
        heads, size = (
            ("num_global_key_value_heads", "global_head_dim") if is_global else ("num_key_value_heads", "head_dim")
        )
        keys = config[heads] * config[size]
        pieces = outputs.tensor_split([-2 * keys, -keys])
    elif parts == "qkv+z":
        pieces = outputs.tensor_split([-config["linear_num_value_heads"] * config["linear_value_head_dim"]])
    elif config["model_type"] == "gpt_oss":  # Ollama's early files keep OpenAI's alternating gate and up
        pieces = outputs[0::2], outputs[1::2]
    else:
        pieces = outputs.tensor_split(2)
    for part, piece in zip(parts.split("+"), pieces, strict=True):
        yield block + pattern.format(part) + suffix, replace(whole, outputs=piece)


def _restore(name: str, view: View, config: dict[str, Any]) -> View:
    if recurrent := re.search(r"\.linear_attn\.(\w+)", name):
        return _restore_recurrent(recurrent[1], view, config)
    if name.endswith("norm.weight") and config["model_type"] in _NORMS_PLUS_ONE:
        return replace(view, restore=lambda weight: weight.float() - 1)
    if name.endswith("shared_expert_gate.weight"):
        return replace(view, restore=lambda weight: weight.reshape(1, -1))
    if re.search(r"\.[qk]_proj\.", name) and config["model_type"] in _PAIRED_ROPE:
        # The file has the two halves of a head in alternation.
        return view.reorder(_swapped(view.count // config["head_dim"], config["head_dim"] // 2, 2, 1))
    return view


def _restore_recurrent(part: str, view: View, config: dict[str, Any]) -> View:
    """transformers keeps a key head's value heads together. The file has the first of each, then the second."""
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    group = config["linear_num_value_heads"] // key_heads
    if part == "out_proj":
        return replace(view, order=_swapped(1, key_heads, group, size)) if group > 1 else view
    if part == "norm":
        return view
    places = _swapped(1, group, key_heads, size if part in ("in_proj_qkv", "in_proj_z", "conv1d") else 1)
    if part in ("in_proj_qkv", "conv1d"):
        queries_and_keys = torch.arange(2 * key_heads * config["linear_key_head_dim"], device="cpu")
        places = torch.cat([queries_and_keys, places + len(queries_and_keys)])
    if part == "conv1d":
        view = replace(view, restore=lambda weight: weight[:, None])
    elif part == "A_log":
        view = replace(view, restore=lambda decay: decay.float().neg().log())
    return view.reorder(places)


def _swapped(outer: int, first: int, second: int, inner: int) -> Tensor:
    """The places of an array of this shape, read with its middle axes swapped."""
    places = torch.arange(outer * first * second * inner, device="cpu")
    return places.view(outer, first, second, inner).transpose(1, 2).flatten()
