"""A decoder's shape, read from config.json by a short description of each family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batching.errors import ModelError
from batching.records import NO_WINDOW
from batching.registry.folder import native_context, read_json, rope_parameters

Json = dict[str, Any]


def _qwen_window(config: Json, layer: int) -> int | None:
    types = config.get("layer_types")
    windowed = types[layer] == "sliding_attention" if types else layer >= config.get("max_window_layers", 28)
    return config.get("sliding_window", 4096) if config.get("use_sliding_window") and windowed else None


@dataclass(frozen=True, slots=True)
class Family:
    window: Callable[[Json, int], int | None] = lambda config, layer: None
    head_norm: bool = False
    defaults: Json = field(default_factory=dict)  # transformers' own, for what a file leaves out


FAMILIES = {
    "llama": Family(),
    "mistral": Family(lambda config, layer: config.get("sliding_window", 4096), defaults={"num_key_value_heads": 8}),
    "qwen2": Family(_qwen_window),
    "qwen3": Family(_qwen_window, head_norm=True, defaults={"head_dim": 128}),
}


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # one for each layer
    head_norm: bool
    eps: float
    tied_head: bool
    rope: Json
    native_context: int
    stored_dtype: str | None
    quantization: Json


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    config = read_json(path)
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise ModelError(f"Its architecture, {config.get('model_type')!r}, is not one of {', '.join(FAMILIES)}.")
    # Null means not set, except that a null window is none.
    config = family.defaults | {
        key: value for key, value in config.items() if value is not None or key == "sliding_window"
    }
    if config.get("hidden_act", "silu") != "silu":
        raise ModelError(f"Its activation is {config['hidden_act']!r}, and only silu is supported.")
    try:
        heads, hidden = int(config["num_attention_heads"]), int(config["hidden_size"])
        return DecoderConfig(
            vocabulary=int(config["vocab_size"]),
            hidden=hidden,
            feed_forward=int(config["intermediate_size"]),
            heads=heads,
            kv_heads=int(config.get("num_key_value_heads", heads)),
            head_dim=int(config.get("head_dim", hidden // heads)),
            windows=tuple(
                family.window(config, layer) or NO_WINDOW for layer in range(int(config["num_hidden_layers"]))
            ),
            head_norm=family.head_norm,
            eps=float(config.get("rms_norm_eps", 1e-6)),
            tied_head=config.get("tie_word_embeddings", False),
            rope=rope_parameters(config),
            native_context=native_context(config),
            stored_dtype=config.get("dtype") or config.get("torch_dtype"),
            quantization=read_json(folder / "quantize_config.json") | (config.get("quantization_config") or {}),
        )
    except KeyError as missing:
        raise ModelError(f"{path} has no {missing}.") from None
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} has a value of the wrong kind: {error}") from None
