"""The families that the native decoder runs, each a short description read from config.json."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from batching.errors import ModelError
from batching.layers.specs import DecoderConfig
from batching.models import gemma, gpt_oss, llama, qwen3_5, smollm3
from batching.models.common import Json, longest_context, native_context


@dataclass(frozen=True, slots=True)
class Family:
    describe: Callable[[Json], DecoderConfig]
    defaults: Json = field(default_factory=dict)  # transformers' own, for what published files leave out


_MISTRAL = {"num_key_value_heads": 8, "sliding_window": None}
_QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25}
_GEMMA = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 256, "sliding_window": 4096, "vocab_size": 262208}
_GEMMA4 = _GEMMA | {"rope_parameters": gemma.GEMMA4_ROPE, "vocab_size": 262144}

# By `model_type`.
FAMILIES = {
    "llama": Family(llama.llama),
    "mistral": Family(llama.mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral3": Family(llama.mistral, _MISTRAL | {"head_dim": 128, "rms_norm_eps": 1e-5}),
    "mixtral": Family(llama.mixtral, _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "smollm3": Family(smollm3.smollm3, {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}),
    "qwen2": Family(llama.qwen2, {"sliding_window": 4096}),
    "qwen3": Family(llama.qwen3, {"sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": Family(llama.qwen3_moe, {"sliding_window": 4096}),
    "qwen3_5_text": Family(qwen3_5.qwen3_5, _QWEN3_5),
    "qwen3_5_moe_text": Family(qwen3_5.qwen3_5_moe, _QWEN3_5),
    "gemma3_text": Family(gemma.gemma3, _GEMMA3),
    "gemma4_text": Family(gemma.gemma4, _GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256}),
    "gemma4_unified_text": Family(gemma.gemma4, _GEMMA4 | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}),
    "gpt_oss": Family(gpt_oss.gpt_oss, {"head_dim": 64, "sliding_window": 128, "rope_theta": 1.5e5}),
}
# Vision models: the usual type of their text part, and whether its head is tied unless the file says otherwise.
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "mistral3": ("mistral", True),
    "idefics3": ("llama", False),
    "smolvlm": ("llama", False),
}


def outline(config: Json) -> tuple[int, int]:
    """The vocabulary and the context of any language model."""
    with _naming_the_fault():
        text = _text_part(config)[1]
        return int(text["vocab_size"]), native_context(text)


def trained_context(config: Json) -> int | None:
    """The longest context that its training and its own RoPE scaling cover. None if config.json does not say."""
    with _naming_the_fault():
        text = _text_part(config)[1]
        is_scaled_already = str(config.get("model_type")).startswith("gemma3")  # its length includes its factor
        return native_context(text) if is_scaled_already else longest_context(text)


def read_config(config: Json) -> DecoderConfig | None:
    """None for an architecture that only transformers runs."""
    with _naming_the_fault():
        family, text = _text_part(config)
        return family.describe(text) if family else None


def _text_part(config: Json) -> tuple[Family | None, Json]:
    model_type, text = config.get("model_type", ""), config.get("text_config") or config
    if model_type in WRAPPERS:
        usual_type, tied = WRAPPERS[model_type]
        model_type = usual_type if text is config else text.get("model_type", usual_type)
        tied = config.get("tie_word_embeddings", tied) or text.get("tie_word_embeddings", False)
        text = {"dtype": config.get("dtype") or config.get("torch_dtype")} | text | {"tie_word_embeddings": tied}
    family = FAMILIES.get(model_type)
    # Null means not set, except that a null window is none.
    given = {key: value for key, value in text.items() if value is not None or key == "sliding_window"}
    return family, (family.defaults if family else {}) | given


@contextmanager
def _naming_the_fault() -> Iterator[None]:
    try:
        yield
    except KeyError as missing:
        raise ModelError(f"Its config.json has no {missing}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"Its config.json has a value of the wrong kind: {error}") from None
