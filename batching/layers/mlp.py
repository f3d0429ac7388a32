"""The gated feed-forward block."""

from torch import Tensor

from batching.layers.forward import ForwardContext
from batching.layers.specs import Activation, MLPSpec
from batching.layers.weight_loader import WeightLoader


class GatedUnit:
    def __init__(self, name: str, width: int, activation: Activation, load: WeightLoader) -> None:
        self._activation = activation
        self.gate_up = load.linear(load.config.hidden, {f"{name}.gate_proj": width, f"{name}.up_proj": width})
        self.down = load.linear(width, {f"{name}.down_proj": load.config.hidden})

    def __call__(self, ordered: Tensor, step: ForwardContext) -> Tensor:
        gate, up = step.linear(self.gate_up, ordered).chunk(2, dim=1)
        return step.linear(self.down, step.kernels.activate(gate, up, self._activation, self.down.order))


class MLP:
    def __init__(self, spec: MLPSpec, load: WeightLoader) -> None:
        self._norm = load.norm(spec.norm)
        self.unit = GatedUnit(spec.name, spec.width, spec.activation, load)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return self.unit(step.add_norm(x, self._norm, self.unit.gate_up.order), step)
