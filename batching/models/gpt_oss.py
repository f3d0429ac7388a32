"""gpt-oss: sliding-window and full layers in turn, attention sinks, and experts with biases."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata, moe_config, rope_parameters, sliding_window_config
from batching.checkpoint.gguf.names import STANDARD_NAMES
from batching.layers.specs import Activation, DecoderConfig
from batching.models import common
from batching.models.base import Json, LanguageModel
from batching.models.common import SLIDING

_DEFAULTS = {"head_dim": 64, "sliding_window": 128, "rope_theta": 1.5e5}
_GGUF_NAMES = STANDARD_NAMES.extended(
    {
        "attn_sinks.weight": "self_attn.sinks",
        "attn_sinks": "self_attn.sinks",  # Ollama's
        "ffn_gate_inp": "mlp.router",
    }
)


def build_decoder(config: Json) -> DecoderConfig:
    heads = common.heads_by_layer_type(config)
    activation = Activation("clamped", float(config.get("swiglu_alpha", 1.702)), float(config.get("swiglu_limit", 7)))
    layer_types = common.layer_types(config, SLIDING, period=2)
    layers = [
        (
            common.attention(layer, heads[layer_type], sinks=True),
            common.moe(config, layer, router=f"{layer}.mlp.router", activation=activation),
        )
        for layer, layer_type in zip(common.layer_names(config), layer_types, strict=True)
    ]
    return common.decoder(config, layers, overflows_float16=True)


def gguf_config(gguf: GgufMetadata) -> Json:
    truncate = gguf.get("rope.scaling.yarn_truncate", False)  # older files lack the key
    return {
        **moe_config(gguf, count_key="num_local_experts", width_key="intermediate_size"),
        **sliding_window_config(gguf, period=2),
        "rope_parameters": rope_parameters(gguf) | {"truncate": truncate},
    }


def _split_gate_and_up(outputs: range, config: Json, layer: int) -> dict[str, range]:
    """Ollama's early files keep OpenAI's alternating gate and up."""
    return {"gate_proj": outputs[0::2], "up_proj": outputs[1::2]}


def _fix_metadata(metadata: Json) -> None:
    """Ollama's files may state a factor without saying that it is YaRN's, or which context it extends."""
    if metadata["general.architecture"] != "gptoss":
        return
    metadata.setdefault("gptoss.rope.scaling.type", "yarn")
    if not metadata.get("gptoss.rope.scaling.original_context_length"):
        original_context = metadata["gptoss.context_length"] / metadata["gptoss.rope.scaling.factor"]
        metadata["gptoss.rope.scaling.original_context_length"] = int(original_context)


FAMILY = [
    LanguageModel("gpt_oss", build_decoder, _DEFAULTS, interleaved_experts=True),
    GgufArchitecture(
        "gpt-oss",
        model_type="gpt_oss",
        config=gguf_config,
        tensor_names=_GGUF_NAMES,
        splits={"gate+up": _split_gate_and_up},
        ollama_name="gptoss",
        ollama_pre_tokenizer="gpt-4o",
        has_early_mxfp4=True,
        fix_metadata=_fix_metadata,
    ),
]
