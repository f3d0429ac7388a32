"""Builds a decoder from its description and a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from batching.layers.blocks import BLOCKS
from batching.layers.decoder import Decoder, LayerInputs, Layers
from batching.layers.embeddings import Embeddings, as_rows
from batching.layers.forward import Block
from batching.layers.linear import Linear
from batching.layers.rope import Rope
from batching.layers.specs import Heads
from batching.layers.weight_loader import WeightLoader
from batching.ops.cpu.matmul import CpuTable
from batching.ops.quantized import Matrix
from batching.ops.reference.embedding import HostTable

# Puts a table of embeddings where it is to stay. The flag says that the head can use a table on the device.
Home = Callable[[Tensor, bool], Tensor | HostTable]


def assemble(load: WeightLoader, ropes: Mapping[Heads, Rope], home: Home) -> Decoder:
    config, hidden = load.config, load.config.hidden
    # The largest matrices come first, while there is room to decode them.
    embeddings, head = _ends(load, home)
    layer_inputs = None
    if width := config.layer_input_width:
        total = width * len(config.layers)
        table = load.checkpoint.matrix("model.embed_tokens_per_layer", total, config.vocabulary)
        # It can be half of the model, so it is decoded on the host, where it usually stays.
        layer_inputs = LayerInputs(
            load.context.on_device(lambda: _embeddings(table(torch.device("cpu")), width**0.5, False, load, home)),
            load.linear(hidden, {"model.per_layer_model_projection": total}),
            load.norm("model.per_layer_projection_norm", width),
        )
    own, norm = assemble_layers(load, ropes), load.norm("model.norm")
    return Decoder(config, own.dtype, own.ropes, own.blocks, own.linears, embeddings, layer_inputs, norm, head)


def assemble_layers(load: WeightLoader, ropes: Mapping[Heads, Rope]) -> Layers:
    layers, blocks = load.config.held_layers, list[Block]()
    for index, layer in enumerate(layers):
        load.context.report("Loading layers", index, len(layers))
        blocks += (BLOCKS[type(spec)](spec, load) for spec in layer)
    load.context.report("Loading layers", len(layers), len(layers))
    kept = {heads: replace(rope, frequencies=load.keep(rope.frequencies)) for heads, rope in ropes.items()}
    return Layers(load.config, load.target.dtype, kept, tuple(blocks), load.linears)


def _ends(load: WeightLoader, home: Home) -> tuple[Embeddings, Linear]:
    config, (device, dtype) = load.config, (load.target.device, load.target.dtype)
    stored = load.checkpoint.matrix("model.embed_tokens", config.hidden, config.vocabulary)
    matrix = load.context.on_device(partial(stored, device))
    tied = config.tied_head and "lm_head.weight" not in load.checkpoint
    # Widening to float32 waits for the lookup, and the head then has a better matmul of its own.
    if isinstance(matrix, Tensor) and dtype != torch.float32:
        matrix = matrix.to(dtype)
    shared = tied and isinstance(matrix, Tensor) and matrix.dtype == dtype
    embeddings = load.context.on_device(partial(_embeddings, matrix, config.embedding_gain, shared, load, home))
    if tied and isinstance(embeddings.table, CpuTable):
        return embeddings, Linear(embeddings.table.matmul, config.hidden)
    if shared and isinstance(embeddings.table, Tensor):
        weight = embeddings.dequantize(embeddings.table)
        return embeddings, Linear(lambda x: F.linear(x, weight), config.hidden)
    if tied:
        return embeddings, load.placed([lambda device: matrix], config.hidden, [config.vocabulary], None)
    return embeddings, load.linear(config.hidden, {"lm_head": config.vocabulary})


def _embeddings(matrix: Matrix, gain: float, shared: bool, load: WeightLoader, home: Home) -> Embeddings:
    if table := load.matmuls.build_table(matrix):
        return Embeddings(table, lambda rows: rows, gain, load.target.dtype)
    rows, dequantize = as_rows(matrix)
    return Embeddings(home(rows, shared), dequantize, gain, load.target.dtype)
