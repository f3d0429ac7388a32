"""Mamba2: a state space layer, which keeps a recurrent state of fixed size in place of a KV cache."""

from torch import Tensor

from batching.layers.convolution import CausalConv
from batching.layers.forward_batch import ForwardContext
from batching.layers.recurrent_specs import Mamba2Spec
from batching.layers.weight_loader import WeightLoader
from batching.ops.reference.mamba2 import StateSpace


class Mamba2:
    """A Mamba2 block runs a short causal convolution, the selective scan, and a gated norm."""

    def __init__(self, spec: Mamba2Spec, loader: WeightLoader) -> None:
        name = spec.name
        hidden = loader.config.hidden
        self._spec = spec
        self._norm = loader.norm(spec.norm)
        self._in_proj = loader.linear(spec.in_proj(hidden))
        self._conv = CausalConv(f"{name}.conv1d", spec.channels, spec.conv_width, loader, silu=True)
        self._space = StateSpace(
            rates=loader.keep(-loader.checkpoint.read(f"{name}.A_log", spec.heads).float().exp()),
            biases=loader.vector(f"{name}.dt_bias", spec.heads),
            skips=loader.vector(f"{name}.D", spec.heads),
        )
        self._out_norm = loader.norm(f"{name}.norm", spec.inner)
        self._out_proj = loader.linear(spec.out_proj(hidden))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        spec = self._spec
        batch = step.batch
        cache = batch.recurrent_states[spec.name]
        projected = step.add_norm_linear(x, self._norm, self._in_proj)
        gate, xbc, dt = projected.split([spec.inner, spec.channels, spec.heads], dim=1)
        xbc = self._conv(xbc, cache, step)
        output = step.kernels.selective_scan(
            xbc, dt, self._space, cache.recurrent_states, batch.recurrent_spans, batch.has_prefill, cache.journal
        )
        output = step.kernels.gated_group_norm(output, gate, self._out_norm, spec.groups, step.eps)
        return step.linear(self._out_proj, self._out_proj.arrange(output))
