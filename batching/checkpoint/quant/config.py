"""What a `quantization_config` says, and whether the server can load it."""

from collections.abc import Iterator, Mapping
from typing import Any

from batching.errors import ModelError
from batching.settings import Loading

INSTEAD = "Download a GGUF, AWQ, GPTQ, FP8 or 16-bit copy of the model instead."

# auto-round writes the tensors of other formats.
_AUTO_ROUND = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "gemm",
}
# By `quant_method`: the ways of packing that are read.
_PACKINGS = {
    "auto-round": set(_AUTO_ROUND.values()),
    "awq": {"gemm"},
    "bitsandbytes": None,
    "compressed-tensors": None,
    "exl2": None,
    "fp8": None,
    "gptq": {"gptq", "gptq_v2"},
    "mxfp4": None,
}
_COMPRESSED = {
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
}
# Ignoring one of these would change the model's results.
_UNAPPLIED = "transform_config", "moe_sparsity_config", "rotation_config", "spinquant_config"


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def qweight_layout(quantization: Mapping[str, Any]) -> str:
    """Of `qweight` tensors: `gptq`, `gptq_v2`, `gemm`, which is AWQ's, or one that is not read."""
    if _method(quantization) == "auto-round":
        stated = str(quantization.get("packing_format") or quantization.get("backend"))
        return _AUTO_ROUND.get(stated, f"'{stated}'")
    if quantization.get("is_marlin_format"):
        return "marlin"
    stated = quantization.get("checkpoint_format") or quantization.get("format") or "gptq"
    if _method(quantization) == "awq":
        stated = quantization.get("version") or quantization.get("format") or "gemm"
        stated = "llm-awq" if quantization.get("backend") == "llm-awq" else stated
    return str(stated).lower()


def block_shape(quantization: Mapping[str, Any]) -> list[int] | None:
    """The outputs and inputs that share a scale, where a block of them does."""
    shapes = (each.get("weight_block_size") or each.get("block_structure") for each in _weight_schemes(quantization))
    return next(filter(None, shapes), None)


def quantizes_activations(quantization: Mapping[str, Any]) -> bool:
    keys = "activation_scheme", "kv_cache_scheme", "input_activations", "output_activations", "load_in_8bit"
    return any(each.get(key) for each in (quantization, *_groups(quantization)) for key in keys)


def check_quantization(config: Mapping[str, Any]) -> None:
    try:
        name = next(_unsupported(config), None)
    except (AttributeError, TypeError) as error:
        raise ModelError(f"The quantization_config in its config.json has a value of the wrong kind: {error}") from None
    if name:
        raise ModelError(f"Its format, {name}, is not supported. {INSTEAD}")


def rounding_bits(settings: Loading, quantized: bool) -> int | None:
    """The width that a model's weights are to be rounded to while it loads."""
    if settings.load_in_4bit and settings.load_in_8bit:
        raise ModelError("--load-in-4bit and --load-in-8bit are both set. Choose one.")
    bits = 4 if settings.load_in_4bit else 8 if settings.load_in_8bit else None
    if bits and quantized:
        raise ModelError(f"It is already quantized, and --load-in-{bits}bit is for 16-bit models. Drop the flag.")
    return bits


def _unsupported(config: Mapping[str, Any]) -> Iterator[str]:
    quantization = quantization_of(config)
    method = _method(quantization)
    if isinstance(config.get("quantization"), Mapping) and "quant_method" not in quantization:
        yield "MLX"
    if method not in _PACKINGS:
        yield " ".join(filter(None, (method, quantization.get("quant_algo"))))
    if (packings := _PACKINGS[method]) and qweight_layout(quantization) not in packings:
        yield f"{method} packed as {qweight_layout(quantization)}"
    if method == "awq" and (bits := quantization.get("bits") or quantization.get("w_bit") or 4) != 4:
        yield f"awq of {bits} bits"
    yield from (f"{method} with a {key}" for key in _UNAPPLIED if quantization.get(key))
    if (sparse := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"{method} {sparse}"
    for group in _groups(quantization):
        stored = group.get("format") or quantization.get("format")
        if group.get("weights") and stored not in _COMPRESSED:
            yield f"{method} {stored}"
    # The shapes of the scales give a group's size, if it is a power of two. GPTQ has g_idx.
    sizes = [each.get("group_size") for each in _weight_schemes(quantization) if method != "gptq"]
    for size in (*sizes, *(block_shape(quantization) or ())):
        if isinstance(size, int) and size > 0 and size.bit_count() > 1:
            yield f"{method} in groups of {size}"


def _method(quantization: Mapping[str, Any]) -> str:
    # The oldest files name none.
    unnamed = "bitsandbytes" if "load_in_8bit" in quantization else "modelopt" if "quant_algo" in quantization else None
    return str(quantization.get("quant_method") or unnamed or "gptq").lower()


def _groups(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group for group in (quantization.get("config_groups") or {}).values() if isinstance(group, Mapping)]


def _weight_schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [quantization, *(group.get("weights") or {} for group in _groups(quantization))]
