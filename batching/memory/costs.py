"""What a model's shape costs in memory."""

from dataclasses import replace

from batching.layers.projections import projections
from batching.layers.specs import AttentionSpec, DecoderConfig, GatedDeltaNetSpec
from batching.types.memory import MemoryCosts
from batching.types.model import SLOT_RANKS, ModelInfo
from batching.types.step import PAGE_TOKENS

_LEAST_TOKEN_BYTES = 64  # pages are counted even where no layer fills them
_ADAPTERS_SHARE, _USUAL_SLOTS = 64, 16  # by default they get this part of the device, and at most this many


def row_bytes(context_tokens: int, vocabulary: int, item_bytes: int, page_tables: int = 1) -> int:
    """Tokens and page tables; then the sampler's offsets and flags, and logits."""
    buffers = 4 * (context_tokens + page_tables * context_tokens // PAGE_TOKENS) + vocabulary * (5 + item_bytes)
    return buffers + row_workspace_bytes(vocabulary, item_bytes)


def row_workspace_bytes(vocabulary: int, item_bytes: int) -> int:
    """Only during a step: the head's result, eagerly and in the graphs' pool, and logprobs."""
    return vocabulary * (2 * item_bytes + 4)


def model_costs(
    config: DecoderConfig, model: ModelInfo, item_bytes: int, image_bytes: int, device_bytes: int
) -> MemoryCosts:
    """Adapters get slots by the device's size, not by what is free, so that one that fits once always does."""
    costs = decoder_costs(config, item_bytes, model.context_tokens, model.weights.settings.cache_8bit)
    slot = SLOT_RANKS * item_bytes * sum(each.inputs + n for each in projections(config) for n in each.outputs.values())
    slots = max(model.adapter.slots if model.adapter else 1, min(_USUAL_SLOTS, device_bytes // _ADAPTERS_SHARE // slot))
    ranks = model.weights.settings.lora_ranks
    slots = slots if ranks is None else -(-ranks // SLOT_RANKS)
    return replace(costs, image=image_bytes, adapter_slot=slot, adapter_slots=slots)


def decoder_costs(config: DecoderConfig, item_bytes: int, context_tokens: int, cache_8bit: bool = False) -> MemoryCosts:
    window = config.window(context_tokens)
    token_bytes = {True: 0, False: 0}  # by whether the layer frees its pages
    for block in config.blocks:
        if isinstance(block, AttentionSpec) and not block.borrows:
            head_bytes = block.heads.dim + 4 if cache_8bit else block.heads.dim * item_bytes
            token_bytes[block.heads.window == window] += 2 * block.heads.kv_count * head_bytes
    live_width = max(block.live_width(config.hidden) for block in config.blocks) + 4 * config.hidden
    live_width += 4 * len(config.layers) * config.layer_input_width
    return MemoryCosts(
        cached_token=max(_LEAST_TOKEN_BYTES, token_bytes[False]),
        # The eager allocator and the graphs' pool each hold a step's activations, and neither packs them perfectly.
        step_token=3 * live_width * item_bytes,
        row=row_bytes(context_tokens, config.vocabulary * config.has_ends, item_bytes, 1 + bool(window)),
        window_token=token_bytes[True],
        state=sum(block.state_bytes(item_bytes) for block in config.blocks if isinstance(block, GatedDeltaNetSpec)),
        window=window,
    )
