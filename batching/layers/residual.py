"""Gemma's small blocks, which shape what enters the residual."""

from torch import Tensor

from batching.layers.forward import ForwardContext
from batching.layers.specs import LayerInputSpec, OutputNormSpec, RescaleSpec
from batching.layers.weight_loader import WeightLoader


class OutputNorm:
    def __init__(self, spec: OutputNormSpec, load: WeightLoader) -> None:
        self._weight = load.norm(spec.name)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return step.norm(x, self._weight)


class Rescale:
    def __init__(self, spec: RescaleSpec, load: WeightLoader) -> None:
        self._factor = float(load.checkpoint.read(spec.name, 1))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        step.residual.mul_(self._factor)
        return x.mul_(self._factor)


class LayerInput:
    def __init__(self, spec: LayerInputSpec, load: WeightLoader) -> None:
        self._spec = spec
        self._gate = load.linear(load.config.hidden, {f"{spec.name}.per_layer_input_gate": spec.width})
        self._out = load.linear(spec.width, {f"{spec.name}.per_layer_projection": load.config.hidden})

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        assert step.layer_inputs is not None
        gate = step.linear(self._gate, self._gate.arrange(step.residual.add_(x)))
        given = step.layer_inputs[:, self._spec.layer]
        return step.linear(self._out, step.kernels.activate(gate, given, self._spec.activation, self._out.order))
