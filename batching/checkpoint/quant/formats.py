"""The table of quantized formats in safetensors files.

A linear layer's format is known by its tensors, so one checkpoint may mix them.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batching.checkpoint.quant import awq, bitsandbytes, exl2, exl3, gptq, nvfp4, scaled
from batching.checkpoint.quant.config import qweight_layout
from batching.ops.quantized import QuantizedMatrix

# Parts that say nothing about outputs. Experts are decoded together only where theirs are equal.
GROUP_INDEX_PARTS = "g_idx", "weight_g_idx"
GLOBAL_SCALE_PARTS = "weight_global_scale", "weight_scale_2"  # that hold one number for a whole matrix


@dataclass(frozen=True, slots=True)
class QuantFormat:
    """A QuantFormat names the tensors ("parts") of a module in one format, and the function that decodes them."""

    name: str
    # From its tensors, the count of inputs and the quantization config.
    decode: Callable[[Mapping[str, Tensor], int, Mapping[str, Any]], QuantizedMatrix]
    required: tuple[str, ...]  # the first holds the weights
    optional: tuple[str, ...] = ()
    dtype: str | None = None  # of the weights, as safetensors names it; None is any
    decodes_stacks: bool = True  # whether `decode` takes the tensors of many experts, stacked

    @property
    def weights_part(self) -> str:
        return self.required[0]

    def matches(self, module: str, part: str, dtype: str, tensor_names: Container[str]) -> bool:
        """Whether the tensor `<module>.<part>` holds weights in this format."""
        if part != self.weights_part or self.dtype not in (None, dtype):
            return False
        # Several formats have these, and unquantized modules a `weight` too. So there the second part tells the format.
        return part not in ("weight", "weight_packed") or f"{module}.{self.required[1]}" in tensor_names


_ZEROS_AND_GROUPS = "weight_zero_point", "weight_g_idx"
_FORMATS = (
    QuantFormat(
        "exl2", exl2.decode, ("q_weight", "q_invperm", "q_scale", "q_scale_max", "q_groups"), decodes_stacks=False
    ),
    QuantFormat(
        "compressed-tensors", scaled.decode_packed, ("weight_packed", "weight_scale"), _ZEROS_AND_GROUPS, "I32"
    ),
    QuantFormat("exl3", exl3.decode, ("trellis",), exl3.OPTIONAL_PARTS, decodes_stacks=False),
    QuantFormat(
        "nvfp4", nvfp4.decode_compressed_tensors, ("weight_packed", "weight_global_scale", "weight_scale"), dtype="U8"
    ),
    QuantFormat("nvfp4", nvfp4.decode_modelopt, ("weight", "weight_scale_2", "weight_scale"), dtype="U8"),
    QuantFormat("mxfp4", scaled.decode_mxfp4, ("weight_packed", "weight_scale"), dtype="U8"),
    QuantFormat("int8", scaled.decode_int8, ("weight", "weight_scale"), _ZEROS_AND_GROUPS, "I8"),
    QuantFormat("fp8", scaled.decode_fp8, ("weight", "weight_scale"), ("weight_g_idx",), "F8_E4M3"),
    QuantFormat("fp8", scaled.decode_fp8, ("weight", "weight_scale_inv"), dtype="F8_E4M3"),
    QuantFormat("bitsandbytes", bitsandbytes.decode_8bit, ("weight", "SCB"), ("weight_format",), "I8"),
    QuantFormat(
        "bitsandbytes",
        bitsandbytes.decode_4bit,
        ("weight", "weight.absmax", "weight.quant_map"),
        ("weight.nested_absmax", "weight.nested_quant_map", *bitsandbytes.QUANT_STATE_PARTS),
        decodes_stacks=False,
    ),
)
_AWQ = QuantFormat("awq", awq.decode, ("qweight", "qzeros", "scales"), dtype="I32")
_GPTQ = QuantFormat("gptq", gptq.decode, ("qweight", "qzeros", "scales"), ("g_idx",))


def candidate_formats(quantization: Mapping[str, Any]) -> tuple[QuantFormat, ...]:
    """Only the config tells AWQ from GPTQ."""
    qweight_format = _AWQ if qweight_layout(quantization) == "gemm" else _GPTQ
    return qweight_format, *_FORMATS
