"""Gemma 4's assistant, which drafts tokens for it: a few narrow layers that have queries, but no keys or values.

Some assistants can choose clusters of tokens to score. That goes unused, as every draft's output head is small already.
"""

from dataclasses import replace

from batching.checkpoint.gguf.architecture import GgufArchitecture
from batching.checkpoint.gguf.metadata import GgufMetadata
from batching.errors import ModelError
from batching.layers.draft_specs import AssistantSpec
from batching.layers.specs import AttentionSpec, DecoderConfig, Heads
from batching.models import common, gemma3, gemma4
from batching.models.base import Assistant, Json
from batching.models.common import FULL
from batching.types.step import NO_WINDOW


def build_spec(config: Json, target: DecoderConfig) -> AssistantSpec:
    if config["backbone_hidden_size"] != target.hidden:
        raise ModelError(f"It takes hidden states of {config['backbone_hidden_size']} numbers, not {target.hidden}.")
    config = config | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": None}
    sources = {}
    heads = {}
    for layer_type, stated in gemma4.heads_by_layer_type(config).items():
        sources[layer_type] = source = _last_cached_block(target, layer_type, stated)
        heads[layer_type] = replace(
            stated, kv_count=source.heads.kv_count, window=source.heads.window, bidirectional=False
        )
    layers = []
    for index, layer_type in enumerate(gemma4.read_layer_types(config)):
        layer = common.layer_names(config)[index]
        kv_source = sources[layer_type].name
        layers.append(gemma4.layer_blocks(config, layer, index, layer_type, heads[layer_type], kv_source))
    table_heads = tuple((heads[layer_type], source.heads) for layer_type, source in sources.items())
    return AssistantSpec(gemma3.decoder(config, layers), table_heads, target.hidden)


def _last_cached_block(target: DecoderConfig, layer_type: str, readers: Heads) -> AttentionSpec:
    """The block whose keys and values the assistant's layers of that type read."""
    for block in reversed(target.attention_blocks):
        heads = block.heads
        is_of_type = (heads.window == NO_WINDOW) == (layer_type == FULL)
        if block.kv_cache_heads and is_of_type and heads.dim == readers.dim and readers.count % heads.kv_count == 0:
            return block
    raise ModelError(f"It reads the KV cache of {layer_type} with heads of {readers.dim}, which the model lacks.")


def gguf_config(gguf: GgufMetadata) -> Json:
    return gemma4.gguf_config(gguf) | {"backbone_hidden_size": gguf["embedding_length_out"]}


def _fix_metadata(metadata: Json) -> None:
    gemma4.fix_metadata(metadata)
    metadata.pop("gemma4-assistant.nextn_predict_layers", None)  # it counts all of its layers


FAMILY = [
    Assistant("gemma4_assistant", build_spec, gemma4.DEFAULTS),
    Assistant("gemma4_unified_assistant", build_spec, gemma4.UNIFIED_DEFAULTS),
    GgufArchitecture(
        "gemma4-assistant",
        model_type="gemma4_assistant",
        config=gguf_config,
        tensor_names=gemma4.GGUF_NAMES.extended(
            layer={}, model={"nextn.pre_projection": "pre_projection", "nextn.post_projection": "post_projection"}
        ),
        fix_metadata=_fix_metadata,
    ),
]
