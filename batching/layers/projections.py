"""Lists a decoder's linear layers, which are what a LoRA adapter can target."""

from collections.abc import Collection, Iterator

from batching.layers.specs import DecoderConfig, Projections


def projections(config: DecoderConfig) -> Iterator[Projections]:
    """The LM head and the routed experts are not among them."""
    if config.layer_input_proj:
        yield config.layer_input_proj
    for block in config.blocks:
        yield from block.linears(config.hidden)
        yield from block.small_linears(config.hidden)


def lora_target_shapes(config: DecoderConfig, target_modules: Collection[str]) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of the layers' projections whose names end in one of `target_modules`."""
    shapes = {}
    for linear in projections(config):
        for name, outputs in linear.outputs.items():
            module = name.rpartition(".")[2]
            if ".layers." in name and module in target_modules:
                shapes[name] = linear.inputs, outputs
    return shapes
