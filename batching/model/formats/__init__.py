"""Weight formats. A linear layer's format is known by the names of its tensors, so one checkpoint may mix them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batching.errors import ModelError
from batching.model.formats import exl2, gptq
from batching.ops.quantized import Quantized


@dataclass(frozen=True, slots=True)
class Format:
    required: tuple[str, ...]  # the first marks the format
    optional: tuple[str, ...]
    # From those tensors, the count of inputs and the quantization config.
    decode: Callable[[Mapping[str, Tensor], int, Mapping[str, Any]], Quantized]


# By `quant_method`.
FORMATS = {
    "exl2": Format(("q_weight", "q_invperm", "q_scale", "q_scale_max", "q_groups"), (), exl2.decode),
    "gptq": Format(("qweight", "qzeros", "scales"), ("g_idx",), gptq.decode),
}


def check_supported(quantization: Mapping[str, Any]) -> None:
    method = quantization.get("quant_method", "gptq")  # the oldest GPTQ files name none
    if method == "gptq" and gptq.variant(quantization) not in gptq.VARIANTS:
        method = f"gptq packed as {gptq.variant(quantization)}"
    if method not in FORMATS:
        raise ModelError(f"Its format, {method}, is not supported. Use an EXL2, GPTQ or 16-bit copy of the model.")
