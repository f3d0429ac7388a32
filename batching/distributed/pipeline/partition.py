"""Which layers go on which device, when the first is too small for a model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from batching.errors import ModelError
from batching.layers.specs import AttentionSpec, DecoderConfig
from batching.memory.ledger import GIB, Ledger, in_step, size_cache
from batching.types.memory import DeviceShare, DeviceSpace, MemoryCosts
from batching.types.model import ModelInfo
from batching.types.step import PAGE_TOKENS

# To hold this much of its context, a model takes further GPUs, and then the CPU.
_WORTH_A_GPU_TOKENS, _WORTH_THE_CPU_TOKENS = 32768, 4096
_PARTS = 256  # a device is filled to a multiple of this part of its room
_BESIDE_THE_CPU = 240  # packed weights grow a little on a GPU, by how much is known only after the load

Weigh = Callable[
    [int, range], tuple[int, MemoryCosts]
]  # from a device and layers to their weights' bytes and their costs


def fits_whole(model: ModelInfo, weight_bytes: int, costs: MemoryCosts, site: DeviceSpace) -> bool:
    """So well that no other device is looked at."""
    return _holds(model, weight_bytes, costs, site, _WORTH_A_GPU_TOKENS)


def plan_split(
    model: ModelInfo, config: DecoderConfig, sites: Sequence[DeviceSpace], weigh: Weigh
) -> list[DeviceShare]:
    """The GPUs are filled evenly, and the CPU gets only what they cannot hold. One share means no split."""
    gpus, cuts, weigh = [site for site in sites if site.is_gpu], _cuts(config), cache(weigh)

    def fill(used: Sequence[DeviceSpace], tokens: int, parts: int) -> list[DeviceShare]:
        """Each device takes all that it can. Empty if layers are left over, or if the first gets none."""
        shares, start = list[DeviceShare](), 0
        for device, site in enumerate(in_step(used)):
            site = replace(site, free_bytes=site.free_bytes * parts // _PARTS) if site.is_gpu else site
            # The plan counts on the CPU's smaller steps, so the GPUs leave it something.
            ends = cuts[:-1] if site.is_gpu and not used[-1].is_gpu else cuts
            options = [range(start, end) for end in ends if end > start]

            def overflows(layers: range, device: int = device, site: DeviceSpace = site) -> bool:
                return not _holds(model, *weigh(device, layers), site, tokens)

            if count := bisect_left(options, True, key=overflows):
                layers = options[count - 1]
                shares.append(DeviceShare(device, layers, *weigh(device, layers)))
                start = layers.stop
        return shares if start == len(config.layers) and shares[0].device == 0 else []

    def evenly(tokens: int) -> list[DeviceShare]:
        least = bisect_left(range(_PARTS), True, key=lambda parts: bool(fill(gpus, tokens, parts)))
        return fill(gpus, tokens, least)

    # For as long a context as they can hold, since layers differ in their caches more than in their weights.
    for tokens in (model.context_tokens, _WORTH_A_GPU_TOKENS, _WORTH_THE_CPU_TOKENS):
        if fill(gpus, tokens, _PARTS):
            return evenly(tokens)
    if shares := (fill(sites, _WORTH_THE_CPU_TOKENS, _BESIDE_THE_CPU) if sites != gpus else []) or evenly(PAGE_TOKENS):
        return shares
    rooms = " and ".join(f"{site.name} ({max(0, site.free_bytes) / GIB:.2f} GiB free)" for site in sites[1:])
    raise ModelError(f"Nor does it fit if it is split, with layers on {rooms}.")


def _holds(model: ModelInfo, weight_bytes: int, costs: MemoryCosts, site: DeviceSpace, tokens: int) -> bool:
    """A context that was asked for must fit in any case."""
    settings = model.weights.settings
    tokens = settings.max_seq_len or min(tokens, model.context_tokens, settings.cache_tokens or tokens)
    with suppress(ModelError):
        return bool(size_cache(model, costs, site.defaults, Ledger("", site.free_bytes - weight_bytes), tokens))
    return False


def _cuts(config: DecoderConfig) -> list[int]:
    """Where a device's layers may end: a layer that reads another's cache stays with it."""
    layer_of = {block.name: index for index, layer in enumerate(config.layers) for block in layer}
    leases = [
        (layer_of[block.borrows], layer_of[block.name])
        for block in config.blocks
        if isinstance(block, AttentionSpec) and block.borrows
    ]
    return [cut for cut in range(1, len(config.layers) + 1) if not any(first < cut <= last for first, last in leases)]
