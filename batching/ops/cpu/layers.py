"""Calls the C kernels other than matmuls. They take float32 in multiples of 16, and leave the rest to torch."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from batching.layers.specs import Activation
from batching.logs import WarnOnce
from batching.ops.batch import Batch, LayerCache
from batching.ops.cpu.calls import address, function, room
from batching.ops.kernels import REFERENCE_KERNELS, Kernels
from batching.ops.reference.gated_delta_net import Decay
from batching.ops.reference.lora import Choice, Factors
from batching.ops.reference.moe import Routes
from batching.ops.reference.rope import HeadNorms, Projected

log = logging.getLogger(__name__)

_ACTIVATIONS = {"silu": 0, "gelu": 1, "sigmoid": 2, "clamped": 3}


def _pages(cache: LayerCache, batch: Batch) -> tuple[int, ...]:
    places = batch.rows.data_ptr(), batch.positions.data_ptr(), batch.page_table.data_ptr(), batch.page_table.stride(0)
    return *map(address, cache), *places, batch.kv_heads, cache.keys.shape[3]


def cpu_kernels() -> Kernels:
    norm, gates = function("add_norm", 6, 1), function("activate", 11, 2)
    rope, attention = function("rope_store", 27, 1), function("attend", 17, 1)
    low_rank = function("adapt", 15)
    convolution, recurrence = function("convolve", 10), function("delta_rule", 13)
    router, mixer = function("route", 9), function("combine", 9)
    warn_once = WarnOnce(log)

    def suits(x: Tensor) -> bool:
        if x.dtype is torch.float32 and not x.shape[-1] % 16:
            return x.stride(-1) == 1 and not x.requires_grad
        rows = f"rows of {x.shape[-1]} in {x.dtype}"
        warn_once(f"SLOW PATH: plain torch takes {rows}. The CPU's kernels take float32 in multiples of 16.")
        return False

    def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, order: Tensor | None) -> Tensor:
        if not (suits(x) and x.is_contiguous() and (residual is None or residual.is_contiguous())):
            return REFERENCE_KERNELS.add_norm(x, residual, weight, eps, order)
        out, width = room(*x.shape), x.shape[-1]
        norm(x.data_ptr(), address(residual), weight.data_ptr(), out.data_ptr(), x.numel() // width, width, eps)
        return out if order is None else out.index_select(1, order)

    def activate(gate: Tensor, up: Tensor, activation: Activation, order: Tensor | None) -> Tensor:
        heads = gate if gate.dim() == 3 and not gate.shape[2] % 16 else gate.flatten(1)[:, None]
        if not (suits(heads) and suits(up)):
            return REFERENCE_KERNELS.activate(gate, up, activation, order)
        out, (kind, sharpness, limit) = room(*up.shape), activation
        sizes = *up.shape, heads.shape[2], *heads.stride()[:2], up.stride(0)
        gates(*map(address, (heads, up, out, order)), *sizes, _ACTIVATIONS[kind], sharpness, limit)
        return out

    def rope_store(heads: Projected, rotation: Tensor, norms: HeadNorms, cache: LayerCache, batch: Batch) -> Tensor:
        if not suits(heads.queries):
            return REFERENCE_KERNELS.rope_store(heads, rotation, norms, cache, batch)
        out, rotation = room(*heads.queries.shape), rotation.contiguous()
        fields = [*_pages(cache, batch)]
        for part, weight in zip(heads, norms[:3], strict=True):
            fields += (0, 0, 0, 0) if part is None else (part.data_ptr(), *part.stride()[:2], address(weight))
        rope(*fields, rotation.data_ptr(), out.data_ptr(), *out.shape[:2], rotation.shape[2], norms.eps)
        return out

    def attend(queries: Tensor, cache: LayerCache, batch: Batch, scale: float, sinks: Tensor | None) -> Tensor:
        if not suits(queries):
            return REFERENCE_KERNELS.attend(queries, cache, batch, scale, sinks)
        (tokens, heads, dim), queries = queries.shape, queries.contiguous()
        out, horizons = room(tokens, heads * dim), batch.positions if batch.horizons is None else batch.horizons
        tensors = queries.data_ptr(), address(sinks), out.data_ptr(), horizons.data_ptr()
        attention(*_pages(cache, batch), *tensors, tokens, heads, batch.window, scale)
        return out

    def adapt(x: Tensor, out: Tensor, factors: Factors, choice: Choice, *widths: int) -> None:
        if not suits(x):
            REFERENCE_KERNELS.adapt(x, out, factors, choice, *widths)
            return
        projections = factors.down.unbind(1), factors.up.split(widths, 2), out.split(widths, 1)
        for down, up, part in zip(*projections, strict=True):
            sizes = len(x), len(choice.slots), x.shape[1], part.shape[1]
            strides = x.stride(0), down.stride(0), up.stride(1), part.stride(0)
            low_rank(*map(address, (x, down, up, part, *choice)), *sizes, *strides)

    def convolve(x: Tensor, weight: Tensor, recent: Tensor, spans: Tensor) -> Tensor:
        if not suits(x):
            return REFERENCE_KERNELS.convolve(x, weight, recent, spans)
        out, sizes = room(*x.shape), (len(spans), len(x), x.stride(0), x.shape[1], recent.shape[1])
        convolution(*map(address, (x, weight, recent, out, spans)), *sizes)
        return out

    def delta_rule(
        qkv: Tensor, controls: Tensor, decay: Decay, matrices: Tensor, spans: Tensor, prompts: bool
    ) -> Tensor:
        _, heads, key_dim, value_dim = matrices.shape
        if not (suits(qkv[:, -value_dim:]) and qkv.is_contiguous() and controls.is_contiguous()):
            return REFERENCE_KERNELS.delta_rule(qkv, controls, decay, matrices, spans, prompts)
        out, key_heads = room(len(qkv), heads * value_dim), (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
        sizes = len(spans), len(qkv), key_heads, key_dim, heads, value_dim
        recurrence(*map(address, (qkv, controls, *decay, matrices, out, spans)), *sizes)
        return out

    def route(logits: Tensor, top_k: int, renormalize: bool, gains: Tensor | None) -> Routes:
        if logits.dtype is not torch.float32:
            return REFERENCE_KERNELS.route(logits, top_k, renormalize, gains)
        routes = Routes(room(len(logits), top_k).view(torch.int32), room(len(logits), top_k))
        router(*map(address, (logits, gains, *routes)), *logits.shape, logits.stride(0), top_k, renormalize)
        return routes

    def combine(slots: Tensor, routes: Routes, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
        if not suits(slots):
            return REFERENCE_KERNELS.combine(slots, routes, shared, shared_gate)
        out = room(len(routes.weights), slots.shape[1])
        shared, gate_stride = (None, 0) if shared_gate is None else (shared, shared_gate.stride(0))
        sizes = *routes.weights.shape, slots.shape[1], gate_stride
        mixer(*map(address, (slots, routes.weights, shared, shared_gate, out)), *sizes)
        return out

    return replace(
        REFERENCE_KERNELS,
        add_norm=add_norm,
        activate=activate,
        rope_store=rope_store,
        attend=attend,
        adapt=adapt,
        convolve=convolve,
        delta_rule=delta_rule,
        route=route,
        combine=combine,
    )
