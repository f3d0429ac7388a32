"""Weight formats. A linear layer's format is known by its tensors, so one checkpoint may mix them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batching.checkpoint.quant import awq, bitsandbytes, exl2, gptq, scaled
from batching.checkpoint.quant.config import qweight_layout
from batching.ops.quantized import Quantized

# Parts that say nothing about outputs. Experts are decoded together only where theirs are equal.
SHARED = "g_idx", "weight_g_idx"


@dataclass(frozen=True, slots=True)
class QuantFormat:
    name: str
    # From its tensors, the count of inputs and the quantization config.
    decode: Callable[[Mapping[str, Tensor], int, Mapping[str, Any]], Quantized]
    required: tuple[str, ...]  # the first holds the weights, and marks the format; beside `weight`, the second does
    optional: tuple[str, ...] = ()
    dtype: str | None = None  # of the first, as safetensors names it
    stacks: bool = True  # whether `decode` takes the tensors of many experts, stacked


_GROUPING = "weight_zero_point", "weight_g_idx"
_NESTING = "weight.nested_absmax", "weight.nested_quant_map", *bitsandbytes.STATES
_FORMATS = (
    QuantFormat("exl2", exl2.decode, ("q_weight", "q_invperm", "q_scale", "q_scale_max", "q_groups"), stacks=False),
    QuantFormat("compressed-tensors", scaled.decode_packed, ("weight_packed", "weight_scale"), _GROUPING, "I32"),
    QuantFormat("mxfp4", scaled.decode_mxfp4, ("weight_packed", "weight_scale"), dtype="U8"),
    QuantFormat("int8", scaled.decode_int8, ("weight", "weight_scale"), _GROUPING, "I8"),
    QuantFormat("fp8", scaled.decode_fp8, ("weight", "weight_scale"), ("weight_g_idx",), "F8_E4M3"),
    QuantFormat("fp8", scaled.decode_fp8, ("weight", "weight_scale_inv"), dtype="F8_E4M3"),
    QuantFormat("bitsandbytes", bitsandbytes.decode_8bit, ("weight", "SCB"), ("weight_format",), "I8"),
    QuantFormat(
        "bitsandbytes",
        bitsandbytes.decode_4bit,
        ("weight", "weight.absmax", "weight.quant_map"),
        _NESTING,
        stacks=False,
    ),
)
_AWQ = QuantFormat("awq", awq.decode, ("qweight", "qzeros", "scales"), dtype="I32")
_GPTQ = QuantFormat("gptq", gptq.decode, ("qweight", "qzeros", "scales"), ("g_idx",))


def candidates(quantization: Mapping[str, Any]) -> tuple[QuantFormat, ...]:
    """Only the config tells AWQ from GPTQ."""
    return _AWQ if qweight_layout(quantization) == "gemm" else _GPTQ, *_FORMATS
