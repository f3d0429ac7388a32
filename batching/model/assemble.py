"""Builds a decoder from a checkpoint. Files are read on the calling thread, and weights placed on the device thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.families import DecoderConfig
from batching.model.checkpoint import Checkpoint
from batching.model.decoder import Attention, Decoder, FeedForward
from batching.model.linear import Linear
from batching.ops.products.base import Product, Target, side_by_side
from batching.ops.products.dense import dense_product
from batching.ops.quantized import Matrix, Quantized
from batching.ops.rope import HeadNorm
from batching.records import LoadContext

_EMBEDDINGS = "model.embed_tokens.weight"


@dataclass(frozen=True, slots=True)
class _Projection:
    """One projection, as the file has it."""

    name: str
    outputs: int
    decode: Callable[[torch.device], Matrix]
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class Assembler:
    checkpoint: Checkpoint
    config: DecoderConfig
    target: Target
    quantized_product: Callable[[Sequence[Quantized]], Product]
    context: LoadContext

    def decoder(self, frequencies: Tensor, rope_gain: float) -> Decoder:
        config, layers = self.config, []
        for index, window in enumerate(config.windows):
            self.context.report("Loading layers", index, len(config.windows))
            name = f"model.layers.{index}"
            layers.append((self._attention(name, window), self._feed_forward(name)))
        self.context.report("Loading layers", len(layers), len(layers))

        stored = self.checkpoint.read(_EMBEDDINGS, config.vocabulary, config.hidden)
        # Widening to fp32 waits for the lookup.
        embeddings = self._keep(stored if self.target.dtype == torch.float32 else stored.to(self.target.dtype))
        if config.tied_head and "lm_head.weight" not in self.checkpoint:
            head = Linear(self.context.on_device(partial(self._tied_product, embeddings)), config.hidden)
        else:
            head = self.linear(config.hidden, {"lm_head": config.vocabulary})
        norm = self._norm("model.norm", config.hidden)
        return Decoder(embeddings, tuple(layers), norm, head, self._keep(frequencies), rope_gain, config.eps)

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """One layer for projections that read the same input, given by name."""
        projections = [self._read(name, inputs, count) for name, count in outputs.items()]
        return self.context.on_device(partial(self._place, projections, inputs))

    def _attention(self, layer: str, window: int) -> Attention:
        config, name = self.config, f"{layer}.self_attn"
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        head_norm = None
        if config.head_norm:
            query_norm, key_norm = (self._norm(f"{name}.{part}_norm", config.head_dim) for part in "qk")
            head_norm = HeadNorm(query_norm, key_norm, config.eps)
        return Attention(
            self._norm(f"{layer}.input_layernorm", config.hidden),
            self.linear(config.hidden, {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}),
            head_norm,
            self.linear(queries, {f"{name}.o_proj": config.hidden}),
            window,
        )

    def _feed_forward(self, layer: str) -> FeedForward:
        hidden, wide = self.config.hidden, self.config.feed_forward
        return FeedForward(
            self._norm(f"{layer}.post_attention_layernorm", hidden),
            self.linear(hidden, {f"{layer}.mlp.gate_proj": wide, f"{layer}.mlp.up_proj": wide}),
            self.linear(wide, {f"{layer}.mlp.down_proj": hidden}),
        )

    def _norm(self, name: str, width: int) -> Tensor:
        return self._keep(self.checkpoint.read(f"{name}.weight", width).to(self.target.dtype))

    def _keep(self, tensor: Tensor) -> Tensor:
        return self.context.on_device(partial(self.target.keep, tensor))

    def _tied_product(self, embeddings: Tensor) -> Product:
        if embeddings.dtype == self.target.dtype:
            return lambda x: F.linear(x, embeddings)
        return dense_product(embeddings, self.target)

    def _read(self, name: str, inputs: int, outputs: int) -> _Projection:
        read, decode = self.checkpoint.read, self.checkpoint.matrix(name, inputs, outputs)
        bias = read(f"{name}.bias")[:outputs] if f"{name}.bias" in self.checkpoint else None
        # Old GPTQ files give every layer a bias of zeros.
        return _Projection(name, outputs, decode, bias if bias is not None and bias.any() else None)

    def _place(self, projections: list[_Projection], inputs: int) -> Linear:
        bias = None
        if any(each.bias is not None for each in projections):
            parts = [torch.zeros(each.outputs) if each.bias is None else each.bias.float() for each in projections]
            bias = self.target.keep(torch.cat(parts).to(self.target.dtype))

        matrices = [each.decode(self.target.device) for each in projections]
        outputs = [each.outputs for each in projections]
        if fused := self._fuse(matrices, outputs, inputs):
            return Linear(fused.product, inputs, fused.order, bias)
        apart = [self._fuse([matrix], [count], inputs) for matrix, count in zip(matrices, outputs, strict=True)]
        return Linear(side_by_side([_arranging(linear) for linear in apart if linear]), inputs, None, bias)

    def _fuse(self, matrices: list[Tensor | Quantized], outputs: list[int], inputs: int) -> Linear | None:
        """None unless all are dense, or all are quantized with their rows in one order. One matrix always fuses."""
        dense = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        parts = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
        if not parts:
            return Linear(dense_product(torch.cat(dense) if dense[1:] else dense[0], self.target), inputs)
        order = parts[0].order
        padded = [part.outputs for part in parts] != outputs
        if dense or (len(parts) > 1 and padded) or not all(_same_order(part.order, order) for part in parts):
            return None
        whole = self.quantized_product(parts)
        product = (lambda x: whole(x)[:, : outputs[0]].contiguous()) if padded else whole
        return Linear(product, inputs, None if order is None else self.target.keep(order))


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def _arranging(linear: Linear) -> Product:
    return lambda x: linear(linear.arrange(x))
