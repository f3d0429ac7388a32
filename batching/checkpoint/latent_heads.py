"""Presents latent attention's `kv_b_proj` as the two stacks of matrices, one for each head, that it is applied as."""

from collections.abc import Callable

import torch
from torch import Tensor

from batching.checkpoint.base import Checkpoint
from batching.layers.latent_specs import LatentAttentionSpec
from batching.layers.specs import DecoderConfig
from batching.ops.quantized import Matrix


def with_latent_heads(checkpoint: Checkpoint, config: DecoderConfig) -> Checkpoint:
    specs = {block.name: block for block in config.blocks if isinstance(block, LatentAttentionSpec)}
    return _LatentHeadsCheckpoint(checkpoint, specs) if specs else checkpoint


class _LatentHeadsCheckpoint:
    """A _LatentHeadsCheckpoint has the matrices `k_b_proj` and `v_b_proj`, whichever way the files store them."""

    def __init__(self, stored: Checkpoint, specs: dict[str, LatentAttentionSpec]) -> None:
        self._stored = stored
        self._specs = specs
        self.formats = stored.formats

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *shape: int) -> Tensor:
        return self._stored.read(name, *shape)

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> Callable[[torch.device], list[Matrix]]:
        return self._stored.experts(name, count, inputs, outputs)

    def matrix(self, name: str, inputs: int, outputs: int) -> Callable[[torch.device], Matrix]:
        spec = self._specs.get(name.rpartition(".")[0])
        if spec is None or name not in (spec.k_b_proj.name, spec.v_b_proj.name):
            return self._stored.matrix(name, inputs, outputs)
        if f"{name}.weight" in self._stored:  # llama.cpp's converter has split it, and may have quantized the parts
            decode = self._stored.experts(name, spec.heads.count, inputs, outputs // spec.heads.count)
            return lambda device: decode(device)[0]
        keys, values = self._read_by_head(spec).split([spec.content_dim, spec.value_dim], dim=1)
        weight = (keys.mT if name == spec.k_b_proj.name else values).reshape(outputs, inputs).contiguous()
        return lambda device: weight

    def _read_by_head(self, spec: LatentAttentionSpec) -> Tensor:
        """Dequantized to 16 bits if need be, since no format's groups survive a transposition."""
        heads = spec.heads
        outputs = heads.count * (spec.content_dim + spec.value_dim)
        weight = self._stored.read(f"{spec.name}.kv_b_proj.weight", outputs, heads.latent)
        if self.formats and weight.dtype == torch.float32:
            weight = weight.half()
        return weight.view(heads.count, -1, heads.latent)
