"""A decoder's linear layers, apart from its head and its routed experts."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from batching.layers import specs
from batching.layers.specs import DecoderConfig


class Projections(NamedTuple):
    """Those that read one input, and whose outputs lie side by side."""

    inputs: int
    outputs: dict[str, int]  # by name


def projections(config: DecoderConfig) -> Iterator[Projections]:
    hidden = config.hidden

    def unit(name: str, inputs: dict[str, int], out: str, width: int) -> Iterator[Projections]:
        yield Projections(hidden, {f"{name}.{part}": count for part, count in inputs.items()})
        yield Projections(width, {f"{name}.{out}": hidden})

    if config.layer_input_width and config.has_ends:
        yield Projections(hidden, {"model.per_layer_model_projection": config.layer_input_width * len(config.layers)})
    for spec in config.blocks:
        match spec:
            case specs.AttentionSpec(name, heads=heads):
                yield Projections(hidden, spec.projections)
                yield Projections(heads.count * heads.dim, {f"{name}.o_proj": hidden})
            case specs.GatedDeltaNetSpec(name):
                yield from unit(name, {"in_proj_qkv": spec.channels, "in_proj_z": spec.values}, "out_proj", spec.values)
                yield Projections(hidden, {f"{name}.in_proj_{part}": spec.value_heads for part in "ba"})
            case specs.ParallelMoESpec():
                yield Projections(hidden, {f"{spec.router}.proj": spec.count})
            case specs.MoESpec(name, shared_width=width) if width:
                yield from unit(f"{name}.shared_expert", {"gate_proj": width, "up_proj": width}, "down_proj", width)
                yield Projections(hidden, {f"{name}.shared_expert_gate": 1})
            case specs.MLPSpec(name, width=width) if not isinstance(spec, specs.MoESpec):
                yield from unit(name, {"gate_proj": width, "up_proj": width}, "down_proj", width)
            case specs.LayerInputSpec(name, width=width):
                yield from unit(name, {"per_layer_input_gate": width}, "per_layer_projection", width)


def targeted(config: DecoderConfig, leaves: Collection[str]) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of the layers' projections whose names end in one of `leaves`."""
    return {
        name: (inputs, count)
        for inputs, outputs in projections(config)
        for name, count in outputs.items()
        if ".layers." in name and name.rpartition(".")[2] in leaves
    }
