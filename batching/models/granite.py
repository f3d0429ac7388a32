"""Granite, dense and MoE: a Llama with constants that multiply the embeddings, scores, blocks' outputs and logits."""

from collections.abc import Callable, Iterable
from typing import Any

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.layout import deinterleave_rope
from batching.checkpoint.gguf.metadata import GgufMetadata, mlp_config, moe_config
from batching.errors import ModelError
from batching.layers.specs import BlockSpec, DecoderConfig, GainSpec
from batching.models import common
from batching.models.base import Json, LanguageModel

DEFAULTS = {"attention_multiplier": 1.0, "embedding_multiplier": 1.0, "logits_scaling": 1.0, "residual_multiplier": 1.0}


def build_decoder(config: Json) -> DecoderConfig:
    return _attention_decoder(config, common.mlp)


def build_moe_decoder(config: Json) -> DecoderConfig:
    return _attention_decoder(config, common.moe)


def _attention_decoder(config: Json, feed_forward: Callable[[Json, str], BlockSpec]) -> DecoderConfig:
    heads = common.heads(config, scale=float(config["attention_multiplier"]))
    layers = [(common.attention(layer, heads), feed_forward(config, layer)) for layer in common.layer_names(config)]
    return decoder(config, layers)


def decoder(config: Json, layers: Iterable[Iterable[BlockSpec]], **options: Any) -> DecoderConfig:
    """Adds all multipliers but that of attention."""
    scaled_layers = []
    for index, layer in enumerate(layers):
        # Not as `embedding_gain`, since training takes that for a part of transformers' table.
        blocks = _gain("model.embed_tokens", config["embedding_multiplier"]) if index == 0 else []
        for block in layer:
            blocks += [block, *_gain(block.name, config["residual_multiplier"])]
        scaled_layers.append(blocks)
    return common.decoder(config, scaled_layers, logit_gain=1 / config["logits_scaling"], **options)


def _gain(module: str, gain: float) -> list[BlockSpec]:
    return [] if gain == 1 else [GainSpec(f"{module}.multiplier", float(gain))]


# GGUF


def gguf_multipliers(gguf: GgufMetadata) -> Json:
    return {
        "attention_multiplier": gguf.get("attention.scale") or gguf.head_dim**-0.5,
        "embedding_multiplier": gguf.get("embedding_scale") or 1.0,
        "logits_scaling": gguf.get("logit_scale") or 1.0,
        "residual_multiplier": gguf.get("residual_scale") or 1.0,
    }


def gguf_config(gguf: GgufMetadata) -> Json:
    """Granite 4's models without Mamba layers have these architectures too."""
    if not gguf.get("rope.scaling.finetuned", True):  # llama.cpp's switch for RoPE
        raise ModelError("It is a Granite without RoPE, which is not read from GGUF files. Download the original.")
    if not gguf.get("expert_count"):
        return gguf_multipliers(gguf) | mlp_config(gguf) | {"model_type": "granite"}
    experts = moe_config(gguf, count_key="num_local_experts", width_key="intermediate_size")
    return gguf_multipliers(gguf) | experts | {"model_type": "granitemoe"}


FAMILY = [
    LanguageModel("granite", build_decoder, DEFAULTS),
    LanguageModel(
        "granitemoe",
        build_moe_decoder,
        DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2},
        training_obstacle=lambda config: "transformers has other names for its MoE's modules",
    ),
    GgufArchitecture("granite", model_type="granite", config=gguf_config, restore=deinterleave_rope),
    GgufArchitecture("granitemoe", model_type="granitemoe", config=gguf_config, restore=deinterleave_rope),
]
