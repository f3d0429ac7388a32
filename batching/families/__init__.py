"""A decoder's shape, read from config.json by a short description of each family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batching.errors import ModelError
from batching.records import NO_WINDOW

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


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """In transformers' present form, whichever form the file has."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": float(config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta") or 1e4),
        "original_max_position_embeddings": config.get("original_max_position_embeddings") or _stated_context(config),
        **{name: value for name, value in given.items() if value is not None},
    }


def _stated_context(config: dict[str, Any]) -> int:
    return int(config.get("max_position_embeddings") or 2048)


def native_context(config: dict[str, Any]) -> int:
    rope, context = rope_parameters(config), _stated_context(config)
    if rope["rope_type"] == "yarn":  # users add YaRN to a config without raising its length
        return max(context, int(rope["original_max_position_embeddings"] * rope.get("factor", 1)))
    return context


def outline(config: Json) -> tuple[int, int]:
    """The vocabulary and the context of any language model."""
    config = config.get("text_config") or config
    try:
        return int(config["vocab_size"]), native_context(config)
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"Its config.json does not describe a language model: {error!r}") from None


def read_config(config: Json) -> DecoderConfig:
    path = "Its config.json"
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
        )
    except KeyError as missing:
        raise ModelError(f"{path} has no {missing}.") from None
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} has a value of the wrong kind: {error}") from None
