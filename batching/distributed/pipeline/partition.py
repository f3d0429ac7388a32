"""Which layers go on which device, when the first is too small for a model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from batching.errors import ModelError
from batching.layers.specs import DecoderConfig
from batching.memory.ledger import GIB, Ledger, size_cache, with_common_defaults
from batching.types.memory import DeviceShare, DeviceSpace, MemoryCosts
from batching.types.model import ModelInfo
from batching.types.step import PAGE_TOKENS

# To hold this much of its context, a model takes further GPUs, and then the CPU.
_WORTH_A_GPU_TOKENS = 32768
_WORTH_THE_CPU_TOKENS = 4096

# How far a GPU is filled is counted in 256ths of its free memory.
_FULL = 256
_FULL_BESIDE_THE_CPU = 240  # packed weights grow a little on a GPU, by how much is known only after the load

# From a device and some layers, to the bytes of their weights and their other costs.
Estimate = Callable[[int, range], tuple[int, MemoryCosts]]


def fits_whole(model: ModelInfo, weight_bytes: int, costs: MemoryCosts, space: DeviceSpace) -> bool:
    """So well that no other device is looked at."""
    return _fits(model, weight_bytes, costs, space, _WORTH_A_GPU_TOKENS)


def plan_split(
    model: ModelInfo, config: DecoderConfig, spaces: Sequence[DeviceSpace], estimate: Estimate
) -> list[DeviceShare]:
    """The GPUs are filled evenly, and the CPU gets only what they cannot hold. One share means no split."""
    gpus = [space for space in spaces if space.is_gpu]
    boundaries = _stage_boundaries(config)
    estimate = cache(estimate)

    def most_layers(device: int, space: DeviceSpace, options: list[range], tokens: int) -> range | None:
        def overflows(layers: range) -> bool:
            return not _fits(model, *estimate(device, layers), space, tokens)

        fitting = bisect_left(options, True, key=overflows)
        return options[fitting - 1] if fitting else None

    def fill_in_order(used: Sequence[DeviceSpace], tokens: int, level: int) -> list[DeviceShare]:
        """Each device takes all that it can. Empty if layers are left over, or if the first gets none."""
        shares: list[DeviceShare] = []
        start = 0
        for device, space in enumerate(with_common_defaults(used)):
            ends = boundaries
            if space.is_gpu:
                space = replace(space, free_bytes=space.free_bytes * level // _FULL)
                if not used[-1].is_gpu:  # the plan counts on the CPU's smaller steps, so the GPUs leave it something
                    ends = boundaries[:-1]
            options = [range(start, end) for end in ends if end > start]
            if layers := most_layers(device, space, options, tokens):
                shares.append(DeviceShare(device, layers, *estimate(device, layers)))
                start = layers.stop
        return shares if start == len(config.layers) and shares[0].device == 0 else []

    def fill_gpus_evenly(tokens: int) -> list[DeviceShare]:
        lowest_level = bisect_left(range(_FULL), True, key=lambda level: bool(fill_in_order(gpus, tokens, level)))
        return fill_in_order(gpus, tokens, lowest_level)

    # For as long a context as they can hold, since layers differ in their KV caches more than in their weights.
    for tokens in (model.context_tokens, _WORTH_A_GPU_TOKENS, _WORTH_THE_CPU_TOKENS):
        if fill_in_order(gpus, tokens, _FULL):
            return fill_gpus_evenly(tokens)
    shares = []
    if spaces != gpus:
        shares = fill_in_order(spaces, _WORTH_THE_CPU_TOKENS, _FULL_BESIDE_THE_CPU)
    if not shares:
        shares = fill_gpus_evenly(PAGE_TOKENS)
    if not shares:
        others = " and ".join(f"{space.name} ({max(0, space.free_bytes) / GIB:.2f} GiB free)" for space in spaces[1:])
        raise ModelError(f"Nor does it fit if it is split, with layers on {others}.")
    return shares


def _fits(model: ModelInfo, weight_bytes: int, costs: MemoryCosts, space: DeviceSpace, tokens: int) -> bool:
    """With a KV cache for `tokens`. A context that was asked for must fit in any case."""
    settings = model.weights.settings
    tokens = settings.max_seq_len or min(tokens, model.context_tokens, settings.cache_tokens or tokens)
    try:
        size_cache(model, costs, space.defaults, Ledger("", space.free_bytes - weight_bytes), tokens)
    except ModelError:
        return False
    return True


def _stage_boundaries(config: DecoderConfig) -> list[int]:
    """Where a device's layers may end: a layer that shares another's KV cache stays with it.

    The layers that take the vision tower's inner features stay with the tower.
    """
    layer_of = {block.name: index for index, layer in enumerate(config.layers) for block in layer}
    boundaries = set(range(max(1, config.deepstack_layers), len(config.layers) + 1))
    for block in config.attention_blocks:
        if block.kv_shared_with:
            boundaries -= set(range(layer_of[block.kv_shared_with] + 1, layer_of[block.name] + 1))
    return sorted(boundaries)
