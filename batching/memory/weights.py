"""The one estimate of a model's weights on a device."""

from batching.checkpoint.source import Source
from batching.layers.specs import DecoderConfig, GatedDeltaNetSpec
from batching.memory.inventory import EMBEDDINGS, HEAD, Inventory, head, matrices, tables
from batching.memory.layouts import Layout, doubles_as_head, matrix_bytes, table_bytes
from batching.vision.checkpoint.stored import StoredTower


def weight_bytes(
    config: DecoderConfig, inventory: Inventory, layout: Layout, tables_on_host: bool, tower: StoredTower | None = None
) -> int:
    """`config` may be the part of a model that one device of a split holds, or a rank's shard."""
    total = _vector_bytes(config)
    for matrix in matrices(config):
        for form, count in inventory.forms[matrix.name].items():
            total += count * matrix_bytes(form, matrix.inputs, matrix.outputs, layout, matrix.experts > 0)
    if config.has_ends:
        total += _ends_bytes(config, inventory, layout, tables_on_host)
        total += tower.weight_bytes(layout.item_bytes) if tower else 0
    return total


def transformers_bytes(source: Source, item_bytes: int) -> int:
    """Of a model that transformers runs, which converts every weight to the activations' type."""
    stored = str(source.config.get("dtype") or source.config.get("torch_dtype"))
    return source.weight_bytes * item_bytes // (2 if stored.endswith("float16") else 4)


def _ends_bytes(config: DecoderConfig, inventory: Inventory, layout: Layout, tables_on_host: bool) -> int:
    [head_form] = inventory.forms[HEAD if inventory.has_own_head else EMBEDDINGS]
    is_shared = not inventory.has_own_head and doubles_as_head(head_form, layout)
    total = 0 if is_shared else matrix_bytes(head_form, head(config).inputs, head(config).outputs, layout)
    for table in tables(config):
        [form] = inventory.forms[table.name]
        if not tables_on_host or (is_shared and table.name == EMBEDDINGS):
            total += table_bytes(form, table.inputs, table.outputs, layout)
    return total


def _vector_bytes(config: DecoderConfig) -> int:
    """About one norm for each block, and the convolutions, all in float32."""
    taps = sum(block.conv_width * block.channels for block in config.blocks if isinstance(block, GatedDeltaNetSpec))
    return 4 * (config.hidden * len(config.blocks) + taps)
