"""Describes how to undo what converters to GGUF fuse, permute and fold in. `checkpoint.py` carries it out.

Quantization blocks run along the inputs, so outputs can be selected and permuted without dequantizing anything.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from batching.checkpoint.gguf.header import GgufTensor
from batching.checkpoint.gguf.metadata import Json

if TYPE_CHECKING:
    from torch import Tensor

_FUSED_NAME = re.compile(
    r"(?P<module>model\.layers\.(?P<layer>\d+)\..*?)(?P<parts>[a-z]+(?:\+[a-z]+)+)(?P<suffix>\.\w+)"
)


@dataclass(frozen=True, slots=True)
class Permutation:
    """A Permutation leaves `skipped` indices in place, views the rest in this shape, and swaps the middle axes."""

    shape: tuple[int, int, int, int]
    skipped: int = 0

    @property
    def size(self) -> int:
        outer, first, second, inner = self.shape
        return self.skipped + outer * first * second * inner


@dataclass(frozen=True, slots=True)
class TensorView:
    """A TensorView locates one of transformers' tensors within a stored one."""

    stored: GgufTensor
    output_axis: int  # the last but one of a matrix, the last of a bias
    outputs: range  # which of the stored outputs are its own
    output_permutation: Permutation | None = None  # its output i is outputs[permutation[i]]
    input_permutation: Permutation | None = None  # stored input i is its input permutation[i]
    transform: Callable[["Tensor"], "Tensor"] | None = None  # for small tensors only, as it needs them dequantized
    global_scales: GgufTensor | None = None  # one that multiplies the stored tensor, or one for each expert

    def with_outputs_permuted(self, permutation: Permutation) -> "TensorView":
        if permutation.size != len(self.outputs):
            raise ValueError(f"{len(self.outputs)} outputs, but the header implies {permutation.size}")
        return replace(self, output_permutation=permutation)


# Given the config and the layer's index, which outputs of a fused tensor belong to each projection.
Split = Callable[[range, Json, int], dict[str, range]]
# Given transformers' name for a tensor and the config, the view in which the tensor is as transformers has it.
Restore = Callable[[str, TensorView, Json], TensorView]


def tensor_views(
    name: str, stored: GgufTensor, config: Json, splits: Mapping[str, Split]
) -> Iterator[tuple[str, TensorView]]:
    """The parts of a fused tensor, or else the whole tensor, by name."""
    is_matrix = name.endswith(".weight") and len(stored.shape) > 1
    output_axis = -2 if is_matrix else -1
    outputs = range(stored.shape[output_axis])
    fused = _FUSED_NAME.fullmatch(name)
    if not fused:
        yield name, TensorView(stored, output_axis, outputs)
        return
    split = splits[fused["parts"]]
    for projection, own_outputs in split(outputs, config, int(fused["layer"])).items():
        yield fused["module"] + projection + fused["suffix"], TensorView(stored, output_axis, own_outputs)


def split_qkv(outputs: range, config: Json, layer: int) -> dict[str, range]:
    kv_size = config["num_key_value_heads"] * config["head_dim"]
    return {"q_proj": outputs[: -2 * kv_size], "k_proj": outputs[-2 * kv_size : -kv_size], "v_proj": outputs[-kv_size:]}


def split_in_half(first: str, second: str) -> Split:
    def split(outputs: range, config: Json, layer: int) -> dict[str, range]:
        middle = len(outputs) // 2
        return {first: outputs[:middle], second: outputs[middle:]}

    return split


STANDARD_SPLITS: Mapping[str, Split] = {"q+k+v": split_qkv, "gate+up": split_in_half("gate_proj", "up_proj")}


def as_stored(name: str, view: TensorView, config: Json) -> TensorView:
    return view


def deinterleave_rope(name: str, view: TensorView, config: Json) -> TensorView:
    """For files that alternate the two halves of each query and key head, so that RoPE rotates adjacent pairs."""
    if not re.search(r"\.[qk]_proj\.", name):
        return view
    head_dim = config["head_dim"]
    num_heads = len(view.outputs) // head_dim
    return view.with_outputs_permuted(Permutation((num_heads, head_dim // 2, 2, 1)))


def subtract_one_from_norms(name: str, view: TensorView, config: Json) -> TensorView:
    """For models whose norms multiply by 1 + weight. Their files hold the sum."""
    if not name.endswith("norm.weight"):
        return view
    return replace(view, transform=lambda weight: weight.float() - 1)
