"""Which layers go on which device, when the first is too small for a model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from batching.errors import ModelError
from batching.layers.specs import DecoderConfig
from batching.memory.experts import host_holds_experts, moe_blocks
from batching.memory.ledger import GIB, Ledger, size_cache, with_common_defaults
from batching.types.memory import DeviceShare, DeviceSpace, MemoryCosts
from batching.types.model import ModelInfo
from batching.types.step import PAGE_TOKENS

# To hold this much of its context, a model takes further GPUs, and then host memory.
_WORTH_A_GPU_TOKENS = 32768
_WORTH_THE_HOST_TOKENS = 4096

# How far a GPU is filled is counted in 256ths of its free memory.
_FULL = 256
_FULL_BESIDE_THE_CPU = 240  # packed weights grow a little on a GPU, by how much is known only after the load

# From a device, some layers and whether their routed experts stay in host memory, to the bytes of their weights on
# the device and their other costs.
Estimate = Callable[[int, range, bool], tuple[int, MemoryCosts]]


def fits_whole(model: ModelInfo, weight_bytes: int, costs: MemoryCosts, space: DeviceSpace) -> bool:
    """So well that no other device is looked at. Further GPUs may spare it host memory, or cache more experts."""
    has_to_offload = costs.experts is not None and not model.weights.settings.expert_cache
    return not has_to_offload and _fits(model, weight_bytes, costs, space, _WORTH_A_GPU_TOKENS)


def needs_host_experts(
    model: ModelInfo, config: DecoderConfig, weight_bytes: int, costs: MemoryCosts, space: DeviceSpace
) -> bool:
    """Whether its routed experts stay in host memory if it has only that device. The sizes are with them on it."""
    settings = model.weights.settings
    if not (space.is_gpu and _may_offload(model, config)):
        return False
    if settings.expert_cache and settings.tensor_parallel > 1:
        raise ModelError("--expert-cache does not work with --tensor-parallel. Several GPUs can be split by layers.")
    if settings.tensor_parallel > 1:
        return False
    return bool(settings.expert_cache) or not _fits(model, weight_bytes, costs, space, _WORTH_THE_HOST_TOKENS)


def plan_split(
    model: ModelInfo, config: DecoderConfig, spaces: Sequence[DeviceSpace], estimate: Estimate, host_bytes: int
) -> list[DeviceShare]:
    """The GPUs are filled evenly. What they cannot hold goes to the host: the routed experts, or else whole layers.

    One share means no split. `host_bytes` are available for experts.
    """
    gpus = [space for space in spaces if space.is_gpu]
    filler = _Filler(model, config, cache(estimate))
    may_offload = _may_offload(model, config)
    must_offload = may_offload and bool(model.weights.settings.expert_cache)
    if not must_offload:
        # For as long a context as they can hold, since layers differ in their KV caches more than in their weights.
        for tokens in (model.context_tokens, _WORTH_A_GPU_TOKENS, _WORTH_THE_HOST_TOKENS):
            if filler.fill_in_order(gpus, tokens, _FULL):
                return filler.fill_evenly(gpus, tokens)

    if may_offload:
        for tokens in (_WORTH_A_GPU_TOKENS, _WORTH_THE_HOST_TOKENS):
            shares = filler.fill_with_expert_caches(gpus, tokens)
            if shares and host_holds_experts(shares, host_bytes):
                return shares

    shares = []
    if not must_offload:
        if spaces != gpus:  # the CPU's layers take less host memory than all experts do
            shares = filler.fill_in_order(spaces, _WORTH_THE_HOST_TOKENS, _FULL_BESIDE_THE_CPU)
        shares = shares or filler.fill_evenly(gpus, PAGE_TOKENS)
    if not shares:
        others = " and ".join(f"{space.name} ({max(0, space.free_bytes) / GIB:.2f} GiB free)" for space in spaces[1:])
        raise ModelError(f"Nor does it fit if it is split, with layers on {others}.")
    return shares


class _Filler:
    """A _Filler deals a model's layers out to devices. Each way returns no shares if it fails."""

    def __init__(self, model: ModelInfo, config: DecoderConfig, estimate: Estimate) -> None:
        self._model = model
        self._config = config
        self._estimate = estimate
        self._boundaries = _stage_boundaries(config)

    def fill_in_order(
        self, used: Sequence[DeviceSpace], tokens: int, level: int, expert_slots: int = 0
    ) -> list[DeviceShare]:
        """Each device takes all that it can, and the first must take some. With slots, experts stay in host memory."""
        shares: list[DeviceShare] = []
        start = 0
        for device, space in enumerate(with_common_defaults(used)):
            ends = self._boundaries
            if space.is_gpu:
                space = replace(space, free_bytes=space.free_bytes * level // _FULL)
                if not used[-1].is_gpu:  # the plan counts on the CPU's smaller steps, so the GPUs leave it something
                    ends = ends[:-1]
            options = [range(start, end) for end in ends if end > start]
            overflows = partial(self._overflows, device, space, tokens, expert_slots)
            if fitting := bisect_left(options, True, key=overflows):
                layers = options[fitting - 1]
                shares.append(DeviceShare(device, layers, *self._estimate(device, layers, expert_slots > 0)))
                start = layers.stop
        return shares if start == len(self._config.layers) and shares[0].device == 0 else []

    def fill_evenly(self, gpus: Sequence[DeviceSpace], tokens: int) -> list[DeviceShare]:
        lowest_level = bisect_left(range(_FULL), True, key=lambda level: bool(self.fill_in_order(gpus, tokens, level)))
        return self.fill_in_order(gpus, tokens, lowest_level)

    def fill_with_expert_caches(self, gpus: Sequence[DeviceSpace], tokens: int) -> list[DeviceShare]:
        """All layers get caches of one size, which is the largest that the GPUs allow."""
        fill = partial(self.fill_in_order, gpus, tokens, _FULL)
        most = moe_blocks(self._config)[0].count if len(gpus) > 1 else 1  # a lone GPU has no choice to make
        slots = bisect_left(range(1, most + 1), True, key=lambda slots: not fill(slots))
        return fill(slots) if slots else []

    def _overflows(self, device: int, space: DeviceSpace, tokens: int, expert_slots: int, layers: range) -> bool:
        weight_bytes, costs = self._estimate(device, layers, expert_slots > 0)
        if experts := costs.experts:
            least = min(max(expert_slots, experts.min_slots), experts.max_slots)
            costs = replace(costs, experts=replace(experts, min_slots=least))
        return not _fits(self._model, weight_bytes, costs, space, tokens)


def _may_offload(model: ModelInfo, config: DecoderConfig) -> bool:
    return config.has_moe and model.weights.settings.expert_cache != 1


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
