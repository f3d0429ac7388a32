"""Lists a decoder's linear layers, which are what a LoRA adapter can target."""

from collections.abc import Collection, Iterator

from batching.layers.specs import DecoderConfig, Projections

# A target such as q_proj also stands for the module that a family has fused it into.
_FUSED_PARTS = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}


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
            if ".layers." in name and not {module, *_FUSED_PARTS.get(module, ())}.isdisjoint(target_modules):
                shapes[name] = linear.inputs, outputs
    return shapes
