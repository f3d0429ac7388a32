"""The dense feed-forward block."""

from torch import Tensor

from batching.layers.forward_batch import ForwardContext
from batching.layers.specs import Activation, GatedMLPShape, MLPSpec
from batching.layers.weight_loader import WeightLoader
from batching.ops.reference.activation import gate_and_up


class GatedMLP:
    """A GatedMLP computes down(activation(gate(x)) * up(x)), for a dense block or for a MoE's shared expert."""

    def __init__(self, shape: GatedMLPShape, activation: Activation, loader: WeightLoader) -> None:
        self._activation = activation
        self.gate_up_proj = loader.linear(shape.gate_up_proj(loader.config.hidden))
        self.down_proj = loader.linear(shape.down_proj(loader.config.hidden))

    def __call__(self, ordered: Tensor, step: ForwardContext) -> Tensor:
        """The input's columns are in the order of `gate_up_proj`."""
        gate, up = gate_and_up(step.linear(self.gate_up_proj, ordered), self._activation)
        activated = step.kernels.activate(gate, up, self._activation, self.down_proj.order)
        return step.linear(self.down_proj, activated)


class MLP:
    """An MLP block is a gated MLP, in most families after a norm."""

    def __init__(self, spec: MLPSpec, loader: WeightLoader) -> None:
        self._norm = loader.norm(spec.norm) if spec.norm else None
        self.mlp = GatedMLP(spec.mlp, spec.activation, loader)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        x = step.add_norm(x, self._norm, self.mlp.gate_up_proj.order)
        return self.mlp(x, step)
