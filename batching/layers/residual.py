"""The small blocks that shape what enters the residual."""

import torch
from torch import Tensor

from batching.layers.forward_batch import ForwardContext
from batching.layers.specs import DeepStackSpec, GainSpec, LayerInputSpec, OutputNormSpec, RescaleSpec
from batching.layers.weight_loader import WeightLoader


class OutputNorm:
    """An OutputNorm block norms the output of the block before, which the residual does not hold yet."""

    def __init__(self, spec: OutputNormSpec, loader: WeightLoader) -> None:
        self._eps = loader.config.eps if spec.eps is None else spec.eps
        self._weight = loader.norm(spec.name) if spec.has_weight else loader.keep(torch.ones(loader.config.hidden))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return step.kernels.add_norm(x, None, self._weight, self._eps, None)


class Gain:
    """A Gain block multiplies the output of the block before by a constant."""

    def __init__(self, spec: GainSpec, loader: WeightLoader) -> None:
        self._gain = spec.gain

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return x.mul_(self._gain)


class DeepStack:
    """A DeepStack block adds one of the vision tower's inner features to an image's tokens."""

    def __init__(self, spec: DeepStackSpec, loader: WeightLoader) -> None:
        self._index = spec.index

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        features = step.batch.deepstack
        return x if features is None else x.add_(features[:, self._index])


class Rescale:
    """A Rescale block multiplies the residual, and the output that is still to be added to it, by a stored number."""

    def __init__(self, spec: RescaleSpec, loader: WeightLoader) -> None:
        self._factor = float(loader.checkpoint.read(spec.name, 1))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        step.residual.mul_(self._factor)
        return x.mul_(self._factor)


class LayerInput:
    """A LayerInput block gates this layer's part of a token's per-layer embedding by the residual."""

    def __init__(self, spec: LayerInputSpec, loader: WeightLoader) -> None:
        self._spec = spec
        self._gate_proj = loader.linear(spec.gate_proj(loader.config.hidden))
        self._out_proj = loader.linear(spec.out_proj(loader.config.hidden))

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        assert step.layer_inputs is not None
        step.residual.add_(x)
        gate = step.linear(self._gate_proj, self._gate_proj.arrange(step.residual))
        embedding = step.layer_inputs[:, self._spec.layer]
        activated = step.kernels.activate(gate, embedding, self._spec.activation, self._out_proj.order)
        return step.linear(self._out_proj, activated)
