"""Feed-forward blocks in which each token visits a few of many experts."""

from torch import Tensor

from batching.layers.forward import ForwardContext
from batching.layers.mlp import GatedUnit
from batching.layers.specs import MoESpec, ParallelMoESpec
from batching.layers.weight_loader import WeightLoader
from batching.ops.reference.moe import Routes


class _Units:
    """The gated units of all experts."""

    def __init__(self, spec: MoESpec, load: WeightLoader) -> None:
        name, hidden, self._activation = f"{spec.name}.experts", load.config.hidden, spec.activation
        self.gate_up = load.experts([f"{name}.gate_proj", f"{name}.up_proj"], spec.count, hidden, spec.width)
        self.down = load.experts([f"{name}.down_proj"], spec.count, spec.width, hidden)

    def __call__(self, x: Tensor, routes: Routes, step: ForwardContext) -> Tensor:
        gate, up = self.gate_up(x, routes).chunk(2, dim=1)
        return self.down(step.kernels.activate(gate, up, self._activation, None), routes)


class MoE:
    def __init__(self, spec: MoESpec, load: WeightLoader) -> None:
        self._spec = spec
        self._norm = load.norm(spec.norm)
        self._router = load.small_linear({spec.router: spec.count})
        self.units = _Units(spec, load)
        self._shared = None
        if spec.shared_width:
            unit = GatedUnit(f"{spec.name}.shared_expert", spec.shared_width, spec.activation, load)
            self._shared = unit, load.small_linear({f"{spec.name}.shared_expert_gate": 1})

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        x = step.add_norm(x, self._norm)
        routes = step.route(self._router(x), self._spec.top_k, self._spec.renormalize, None)
        slots = self.units(x, routes, step)
        if self._shared is None:
            return step.kernels.combine(slots, routes, None, None)
        unit, gate = self._shared
        return step.kernels.combine(slots, routes, unit(unit.gate_up.arrange(x), step), step.linear(gate, x))


class ParallelMoE:
    def __init__(self, spec: ParallelMoESpec, load: WeightLoader) -> None:
        hidden, read, self._top_k = load.config.hidden, load.checkpoint.read, spec.top_k
        self._norm, self._out_norm = load.norm(spec.norm), load.norm(spec.out_norm)
        self._router_norm = load.keep(read(f"{spec.router}.scale", hidden).float() * hidden**-0.5)
        self._router = load.small_linear({f"{spec.router}.proj": spec.count})
        self._gains = load.keep(read(f"{spec.router}.per_expert_scale", spec.count))
        self.units = _Units(spec, load)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        logits = step.linear(self._router, step.norm(step.residual, self._router_norm))
        routes = step.route(logits, self._top_k, True, self._gains)
        slots = self.units(step.norm(step.residual, self._norm), routes, step)
        return x.add_(step.norm(step.kernels.combine(slots, routes, None, None), self._out_norm))
