"""Multi-head latent attention (MLA), with the KV cache left compressed.

No head's keys or values are ever made. The matrix that would make its keys is applied to its query instead, and the one
that would make its values to the mean of the latents. In between, all heads attend to the same cached vectors.
"""

import torch
from torch import Tensor

from batching.layers.forward_batch import ForwardContext
from batching.layers.latent_specs import LatentAttentionSpec
from batching.layers.specs import WeightMatrix
from batching.layers.weight_loader import WeightLoader
from batching.ops.matmul.base import ExpertMatmul
from batching.ops.reference.latent_attention import LatentQKV
from batching.ops.reference.moe import Routes


class LatentAttention:
    """A LatentAttention block writes a latent and a rotary key for each token to the KV cache, and attends to them."""

    def __init__(self, spec: LatentAttentionSpec, loader: WeightLoader) -> None:
        hidden = loader.config.hidden
        self._spec = spec
        self._norm = loader.norm(spec.norm)
        self._latent_norm = loader.norm(f"{spec.name}.kv_a_layernorm", spec.heads.latent)
        self.qkv_proj = loader.linear(spec.qkv_proj(hidden))
        if spec.q_b_proj:
            self._query_norm = loader.norm(f"{spec.name}.q_a_layernorm", spec.query_rank)
            self.q_b_proj = loader.linear(spec.q_b_proj)
        self._to_latent = _load_by_head(spec.k_b_proj, spec.heads.count, loader)
        self._from_latent = _load_by_head(spec.v_b_proj, spec.heads.count, loader)
        self.o_proj = loader.linear(spec.o_proj(hidden))
        head_numbers = torch.arange(spec.heads.count, dtype=torch.int32)
        self._head_numbers = loader.context.on_device(lambda: loader.target.keep(head_numbers))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        spec = self._spec
        heads = spec.heads
        tokens = len(x)
        kv_cache = step.batch.kv_caches[spec.name]
        metadata = step.batch.attention_metadata[heads]

        qkv = step.add_norm_linear(x, self._norm, self.qkv_proj)
        q, latents, rotary_keys = qkv.split([spec.query_rank or spec.query_width, heads.latent, heads.dim], dim=1)
        if spec.query_rank:
            normed = step.kernels.add_norm(q.contiguous(), None, self._query_norm, step.eps, self.q_b_proj.order)
            q = step.linear(self.q_b_proj, normed)
        content, rotary_queries = q.unflatten(1, (heads.count, -1)).split([spec.content_dim, heads.dim], dim=2)

        # To a grouped matmul, the heads are experts that every token visits. It reads no routing weights.
        every_head = self._head_numbers.expand(tokens, -1).contiguous()
        routes = Routes(every_head, every_head.view(torch.float32))
        latent_queries = self._to_latent(content.contiguous().flatten(0, 1), routes).view(tokens, heads.count, -1)

        projected = LatentQKV(rotary_queries, latent_queries, rotary_keys, latents)
        cos_sin, query_gain = step.rotations[heads]
        norm = self._latent_norm, step.eps
        queries = step.kernels.latent_store(projected, cos_sin, spec.interleaved_rope, *norm, kv_cache, metadata)
        if query_gain is not None:
            queries *= query_gain
        mean_latents = step.kernels.attend(queries, kv_cache, metadata, heads.scale, None)
        output = self._from_latent(mean_latents.view(-1, heads.latent), routes).view(tokens, -1)
        return step.linear(self.o_proj, self.o_proj.arrange(output))


def _load_by_head(matrix: WeightMatrix, heads: int, loader: WeightLoader) -> ExpertMatmul:
    decode = loader.checkpoint.matrix(matrix.name, matrix.inputs, matrix.outputs)
    return loader.context.on_device(lambda: loader.matmuls.build_experts([[decode(loader.target.device)]], heads, None))
