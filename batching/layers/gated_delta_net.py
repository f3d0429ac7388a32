"""The Gated DeltaNet, which keeps a state of fixed size in place of pages."""

from torch import Tensor

from batching.layers.forward import ForwardContext
from batching.layers.specs import GatedDeltaNetSpec
from batching.layers.weight_loader import WeightLoader
from batching.ops.reference.gated_delta_net import Decay


class GatedDeltaNet:
    def __init__(self, spec: GatedDeltaNetSpec, load: WeightLoader) -> None:
        name, heads, hidden, read = spec.name, spec.value_heads, load.config.hidden, load.checkpoint.read
        self._spec = spec
        self._norm = load.norm(spec.norm)
        self._inputs = load.linear(hidden, {f"{name}.in_proj_qkv": spec.channels, f"{name}.in_proj_z": spec.values})
        self._controls = load.small_linear({f"{name}.in_proj_{part}": heads for part in "ba"}, self._inputs.order)
        self._taps = load.keep(read(f"{name}.conv1d.weight", spec.channels, 1, spec.conv_width)[:, 0].T)
        rates, biases = -read(f"{name}.A_log", heads).float().exp(), read(f"{name}.dt_bias", heads)
        self._decay = Decay(load.keep(rates), load.keep(biases))
        self._head_norm = load.keep(read(f"{name}.norm.weight", spec.value_dim))  # the one norm without an offset
        self._out = load.linear(spec.values, {f"{name}.out_proj": hidden})

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        spec, kernels, spans = self._spec, step.kernels, step.batch.recurrent_spans
        recent, matrices = step.batch.recurrent_states[spec.name]
        x = step.add_norm(x, self._norm, self._inputs.order)
        qkv, gate = step.linear(self._inputs, x).tensor_split([spec.channels], dim=1)
        qkv = kernels.convolve(qkv, self._taps, recent, spans)
        controls = step.linear(self._controls, x)
        mixed = kernels.delta_rule(qkv, controls, self._decay, matrices, spans, step.batch.has_prefill)
        return step.linear(self._out, step.gated_norm(mixed, gate, self._head_norm, self._out.order))
