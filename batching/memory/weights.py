"""The one estimate of a model's weights on a device."""

from batching.layers.specs import EMBEDDINGS, FLOAT32_BYTES, LM_HEAD, DecoderConfig
from batching.memory.kernel_layouts import KernelLayout, embedding_bytes, head_shares_embeddings, matrix_bytes
from batching.memory.weight_inventory import WeightInventory
from batching.vision.checkpoint.stored import StoredTower


def weight_bytes(
    config: DecoderConfig,
    inventory: WeightInventory,
    layout: KernelLayout,
    embeddings_on_host: bool,
    tower: StoredTower | None = None,
    experts_on_host: bool = False,
) -> int:
    """`config` may be a pipeline stage's part of a model, or a tensor-parallel rank's shard."""
    total = FLOAT32_BYTES * sum(block.vector_parameters(config.hidden) for block in config.blocks)
    for matrix in config.matrices:
        if matrix.experts and experts_on_host:
            continue
        for format, count in inventory.formats[matrix.name].items():
            total += count * matrix_bytes(format, matrix.inputs, matrix.outputs, layout, is_expert=matrix.experts > 0)
    if config.has_embeddings_and_head:
        total += _embeddings_and_head_bytes(config, inventory, layout, embeddings_on_host)
        if tower:
            total += tower.weight_bytes(layout.item_bytes)
    return total


def _embeddings_and_head_bytes(
    config: DecoderConfig, inventory: WeightInventory, layout: KernelLayout, embeddings_on_host: bool
) -> int:
    [head_format] = inventory.formats[LM_HEAD if inventory.has_own_head else EMBEDDINGS]
    is_shared = not inventory.has_own_head and head_shares_embeddings(head_format, layout)
    total = 0
    if not is_shared:
        total += matrix_bytes(head_format, config.lm_head.inputs, config.lm_head.outputs, layout)
    for table in config.embedding_tables:
        [format] = inventory.formats[table.name]
        serves_as_head = is_shared and table.name == EMBEDDINGS
        if serves_as_head or not embeddings_on_host:
            total += embedding_bytes(format, table.inputs, table.outputs, layout)
    return total
