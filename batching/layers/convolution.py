"""The causal convolution of recurrent blocks, and LFM2's block, which is little else."""

from torch import Tensor

from batching.layers.forward_batch import ForwardContext
from batching.layers.recurrent_specs import ShortConvSpec
from batching.layers.specs import Activation
from batching.layers.weight_loader import WeightLoader
from batching.ops.reference.gated_delta_net import DeltaCache

_PRODUCT = Activation("identity")


class CausalConv:
    """A CausalConv mixes each channel over a sequence's last few tokens, of which its cache keeps the earlier ones."""

    def __init__(self, name: str, channels: int, width: int, loader: WeightLoader, *, silu: bool) -> None:
        self._weight = loader.keep(loader.checkpoint.read(f"{name}.weight", channels, 1, width)[:, 0].T)
        self._bias = loader.vector(f"{name}.bias", channels) if f"{name}.bias" in loader.checkpoint else None
        self._silu = silu

    def __call__(self, x: Tensor, cache: DeltaCache, step: ForwardContext) -> Tensor:
        spans = step.batch.recurrent_spans
        return step.kernels.convolve(x, self._weight, cache.conv_states, spans, cache.journal, self._bias, self._silu)


class ShortConv:
    """A ShortConv block gates its input, convolves it, and gates it again."""

    def __init__(self, spec: ShortConvSpec, loader: WeightLoader) -> None:
        hidden = loader.config.hidden
        self._name = spec.name
        self._norm = loader.norm(spec.norm)
        self._in_proj = loader.linear(spec.in_proj(hidden))
        self._conv = CausalConv(f"{spec.name}.conv", spec.channels, spec.conv_width, loader, silu=False)
        self._out_proj = loader.linear(spec.out_proj(hidden))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        in_gate, out_gate, x = step.add_norm_linear(x, self._norm, self._in_proj).chunk(3, dim=1)
        x = step.kernels.activate(in_gate, x, _PRODUCT, None)
        x = self._conv(x, step.batch.recurrent_states[self._name], step)
        x = step.kernels.activate(out_gate, x, _PRODUCT, self._out_proj.order)
        return step.linear(self._out_proj, x)
