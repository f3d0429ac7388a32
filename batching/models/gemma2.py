"""Gemma 2: sliding-window and full layers in turn, a norm on both sides of every block, and a cap on the scores."""

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import subtract_one_from_norms
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config, sliding_window_config
from batching.layers.specs import DecoderConfig, OutputNormSpec
from batching.models import common, gemma3
from batching.models.base import Json, LanguageModel
from batching.models.common import FULL, SLIDING

_DEFAULTS = gemma3.SHARED_DEFAULTS | {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def build_decoder(config: Json) -> DecoderConfig:
    scale = config["query_pre_attn_scalar"] ** -0.5
    cap = float(config["attn_logit_softcapping"] or 0)
    heads = {
        FULL: common.heads(config, scale=scale, score_cap=cap),
        SLIDING: common.heads(config, scale=scale, score_cap=cap, window=common.sliding_window(config)),
    }
    layer_types = common.layer_types(config, SLIDING, period=2)
    layers = [
        (
            common.attention(layer, heads[layer_type]),
            OutputNormSpec(f"{layer}.post_attention_layernorm"),
            gemma3.mlp(config, layer, int(config["intermediate_size"])),
            OutputNormSpec(f"{layer}.post_feedforward_layernorm"),
        )
        for layer, layer_type in zip(common.layer_names(config), layer_types, strict=True)
    ]
    return gemma3.decoder(config, layers, norm_offset=1.0)


def _training_obstacle(config: Json) -> str | None:
    return "training has no cap on attention scores" if config["attn_logit_softcapping"] else None


def gguf_config(gguf: GgufMetadata) -> Json:
    # No key records this. The 27B, with 46 layers, is the one model that differs.
    scalar = gguf.hidden_size // gguf.num_heads if gguf.num_layers == 46 else gguf.head_dim
    return {
        **mlp_config(gguf),
        **sliding_window_config(gguf, period=2),
        "query_pre_attn_scalar": scalar,
        "attn_logit_softcapping": gguf.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": gguf.get("final_logit_softcapping", 30.0),
    }


def _fix_metadata(metadata: Json) -> None:
    """The first files lack these keys."""
    metadata.setdefault("gemma2.attention.sliding_window", 4096)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)


FAMILY = [
    LanguageModel("gemma2", build_decoder, _DEFAULTS, training_obstacle=_training_obstacle),
    GgufArchitecture(
        "gemma2",
        model_type="gemma2",
        config=gguf_config,
        tensor_names=gemma3.GGUF_NAMES,
        restore=subtract_one_from_norms,
        fix_metadata=_fix_metadata,
    ),
]
