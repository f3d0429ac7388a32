"""What the families with Mamba2 layers share: the block's checks, and its tensors in GGUF files."""

import math
from dataclasses import replace

from batching.checkpoint.gguf.layout import TensorView
from batching.checkpoint.gguf.names import NameTable
from batching.errors import ModelError
from batching.layers.recurrent_specs import Mamba2Spec
from batching.models.base import Json, NeedsTransformers
from batching.models.common import FULL

MAMBA = "linear_attention"
LEGACY_LAYER_TYPES = {"mamba": MAMBA, "attention": FULL}


def checked(spec: Mamba2Spec, config: Json, activation: str) -> Mamba2Spec:
    if activation != "silu":
        raise ModelError(f"The activation of its Mamba layers is {activation!r}, and not silu.")
    if spec.heads % spec.groups:
        raise ModelError(f"Its {spec.heads} Mamba heads do not make {spec.groups} equal groups.")
    # transformers writes infinity as an object.
    stated = config.get("time_step_limit") or config.get("mamba_dt_limit") or (0, math.inf)
    low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in stated)
    if low > 0 or high < math.inf:
        raise NeedsTransformers
    return spec


def gguf_names(module: str) -> NameTable:
    names = {
        "ssm_in": "in_proj",
        "ssm_conv1d": "conv1d",
        "ssm_dt.bias": "dt_bias",
        "ssm_a": "A_log",
        "ssm_d": "D",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    return {gguf_name: f"{module}.{name}" for gguf_name, name in names.items()}


def restore(name: str, view: TensorView) -> TensorView:
    """`name` is that of a tensor within its Mamba2 module."""
    match name:
        case "conv1d.weight":
            return replace(view, transform=lambda weight: weight[:, None])
        case "A_log":
            return replace(view, transform=lambda rates: rates.float().neg().log().flatten())
        case "D" | "norm.weight":
            return replace(view, transform=lambda weight: weight.flatten())
        case _:
            return view
