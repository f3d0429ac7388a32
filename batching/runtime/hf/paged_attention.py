"""Puts our paged attention in place of a network's own, through transformers' attention interface.

A step's sequences then lie end to end as a batch of one, since all else in such a network takes each token alone.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from batching.layers.forward_batch import ForwardBatch
from batching.layers.specs import AttentionSpec, Heads
from batching.ops.kernels import Kernels
from batching.ops.reference.rope import QKV, HeadNorms
from batching.types.step import NO_WINDOW

IMPLEMENTATION = "batching"  # transformers makes no mask for a name that it has no mask function for
_POSITION_ARGUMENTS = "position_ids", "cache_position"
_PAGED_LAYER_TYPES = {"full_attention", "sliding_attention"}


class NotPageable(Exception):
    """A NotPageable says why the sequences of a network cannot share a forward pass."""


class _AttentionCall(NamedTuple):
    """An _AttentionCall is one layer's request for attention. Its tensors are [tokens, heads, dim], after any RoPE."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    window: int
    score_cap: float
    sinks: Tensor | None


_Attend = Callable[[_AttentionCall], Tensor]  # gives [tokens, heads, the values' dim]
_current_attend: ContextVar[_Attend] = ContextVar("attend")  # not every network passes arguments down to its layers


def _attention_function(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """As transformers calls it, with [1, heads, tokens, dim]."""
    tensors = [name for name, each in options.items() if isinstance(each, Tensor)]
    if attention_mask is not None or set(tensors) - {"s_aux", *_POSITION_ARGUMENTS}:
        raise NotPageable("its attention has a mask or a bias of its own")
    if options.get("is_causal") is False or len(query) > 1 or query.shape[2] != key.shape[2]:
        raise NotPageable("its attention is not plain causal attention")
    call = _AttentionCall(
        queries=query[0].transpose(0, 1),
        keys=key[0].transpose(0, 1),
        values=value[0].transpose(0, 1),
        scale=float(options.get("scaling") or query.shape[3] ** -0.5),
        window=options.get("sliding_window") or NO_WINDOW,
        score_cap=options.get("softcap") or 0.0,
        sinks=options.get("s_aux"),
    )
    return _current_attend.get()(call)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention_function)


def check_pageable(network: Any) -> None:
    """Raises for what a short trial would not show."""
    text = network.config.get_text_config()
    if not network.is_backend_compatible():
        raise NotPageable("transformers does not let its attention be replaced")
    if other_types := set(getattr(text, "layer_types", None) or ()) - _PAGED_LAYER_TYPES:
        raise NotPageable(f"it has layers of type {min(other_types)}")
    rope = str(getattr(text, "rope_parameters", None))
    if "dynamic" in rope or "longrope" in rope:
        raise NotPageable("its RoPE depends on a sequence's length")


def trace_attention(network: Any) -> tuple[AttentionSpec, ...]:
    """A block for each call of attention that a forward pass makes, in their order."""
    blocks: list[AttentionSpec] = []
    distinct_heads: dict[str, Heads] = {}  # layers of one shape share their metadata

    def record(call: _AttentionCall) -> Tensor:
        tokens, count, dim = call.queries.shape
        width = max(dim, call.values.shape[2])
        heads = Heads(count, call.keys.shape[1], width, call.scale, {}, call.window, score_cap=call.score_cap)
        heads = distinct_heads.setdefault(repr(heads), heads)
        blocks.append(AttentionSpec(f"attention.{len(blocks)}", "", heads))
        return call.values.new_zeros(tokens, count, call.values.shape[2])

    tokens = torch.arange(2, device=network.device)
    _run(network, tokens, tokens, tokens, record)
    if not blocks:
        raise NotPageable("it does not use transformers' attention interface")
    if {block.heads.window for block in blocks} != _stated_windows(network.config.get_text_config()):
        raise NotPageable("its sliding window is only in its mask")
    return tuple(blocks)


def paged_logits(
    network: Any, blocks: Sequence[AttentionSpec], tokens: Tensor, wanted: Tensor, batch: ForwardBatch, kernels: Kernels
) -> Tensor:
    """One forward pass of the whole batch. Gives the logits of the tokens at the `wanted` indices."""
    remaining_blocks = iter(blocks)
    no_rotation = torch.empty(len(tokens), 2, 0, dtype=torch.float32, device=tokens.device)

    def attend(call: _AttentionCall) -> Tensor:
        block = next(remaining_blocks)
        heads = block.heads
        cache = batch.kv_caches[block.name]
        metadata = batch.attention_metadata[heads]
        # The kernels take views of one tensor, with heads of one width. Latent attention has narrower values.
        parts = [F.pad(part, (0, heads.dim - part.shape[2])) for part in (call.queries, call.keys, call.values)]
        qkv = torch.cat(parts, dim=1).to(network.dtype).contiguous()
        views = QKV(*qkv.tensor_split((heads.count, heads.count + heads.kv_count), dim=1))
        queries = kernels.rope_store(views, no_rotation, HeadNorms(), cache, metadata)
        sinks = None if call.sinks is None else call.sinks.float()
        output = kernels.attend(queries, cache, metadata, heads.scale, sinks)
        return output.view(queries.shape)[:, :, : call.values.shape[2]].contiguous()

    return _run(network, tokens, batch.positions, wanted, attend)


def _run(network: Any, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: _Attend) -> Tensor:
    previous = _current_attend.set(attend)
    try:
        inputs = {"input_ids": tokens[None].long(), "position_ids": positions[None].long()}
        logits: Tensor = network(**inputs, logits_to_keep=wanted.long(), use_cache=False).logits[0]
    finally:
        _current_attend.reset(previous)
    return logits


def _stated_windows(text_config: Any) -> set[int]:
    window = getattr(text_config, "sliding_window", None) or NO_WINDOW
    layer_types = getattr(text_config, "layer_types", None) or ["sliding_attention"]
    return {window if each == "sliding_attention" else NO_WINDOW for each in layer_types}
