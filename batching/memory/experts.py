"""What a model's routed experts cost if they stay in host memory, and how fast it then runs."""

from collections.abc import Sequence
from typing import NamedTuple

from batching.errors import ModelError
from batching.layers.specs import DecoderConfig, MoESpec
from batching.memory.kernel_layouts import KernelLayout, matrix_bytes
from batching.memory.ledger import GIB, Ledger
from batching.memory.weight_inventory import WeightInventory
from batching.settings import Loading
from batching.types.memory import Capacity, DeviceShare, ExpertCosts

HOST_HEADROOM_BYTES = GIB  # for the server itself, and for the tensors that a load has in flight
# What a decode step of a MoE model is taken to read a second on a desktop GPU, with its many small launches.
_GPU_BYTES_PER_S = 300e9


def moe_blocks(config: DecoderConfig) -> list[MoESpec]:
    return [block for block in config.blocks if isinstance(block, MoESpec)]


def expert_costs(
    config: DecoderConfig, inventory: WeightInventory, layout: KernelLayout, settings: Loading
) -> ExpertCosts | None:
    """None if these layers have no experts."""
    blocks = moe_blocks(config)
    if not blocks:
        return None
    count = blocks[0].count
    top_k = blocks[0].top_k
    if any((block.count, block.top_k) != (count, top_k) for block in blocks):
        raise ModelError("Its experts cannot stay in host memory, as its layers differ in their count of them.")

    record_bytes = []
    for block in blocks:
        # Every expert of a layer gets the room of the largest.
        size_bytes = 0
        for name, inputs, outputs, *_ in block.expert_matrices(config.hidden):
            formats = inventory.formats[name]
            size_bytes += max(matrix_bytes(format, inputs, outputs, layout, is_expert=True) for format in formats)
        record_bytes.append(size_bytes)
    if settings.expert_cache is None:
        return ExpertCosts(count, top_k, tuple(record_bytes), min_slots=top_k, max_slots=count)
    slots = max(1, round(settings.expert_cache * count))
    return ExpertCosts(count, top_k, tuple(record_bytes), min_slots=slots, max_slots=slots)


def host_expert_bytes(shares: Sequence[DeviceShare]) -> int:
    return sum(share.costs.experts.host_bytes for share in shares if share.costs.experts)


def host_holds_experts(shares: Sequence[DeviceShare], available_bytes: int) -> bool:
    return host_expert_bytes(shares) <= available_bytes - HOST_HEADROOM_BYTES


def require_host_memory(shares: Sequence[DeviceShare], available_bytes: int) -> None:
    """Raises, with the numbers, unless the host can hold the experts that these shares leave there."""
    if size_bytes := host_expert_bytes(shares):
        ledger = Ledger("the host", available_bytes - HOST_HEADROOM_BYTES)
        ledger.grant("routed experts", size_bytes, "Close other programs, or use a smaller model or fewer bits.")


class SpeedForecast(NamedTuple):
    """A SpeedForecast holds one client's tokens a second, as estimated from the sizes and the speed of the bus."""

    cached_share: float  # of the experts
    hit_rate: float  # of a trained model
    decode: float  # at that rate
    decode_without_locality: float
    prefill_limit: float  # that the bus sets


def forecast_speed(shares: Sequence[DeviceShare], capacity: Capacity, bus_bytes_per_s: float) -> SpeedForecast:
    costs = [share.costs.experts for share in shares if share.costs.experts]
    host_bytes = host_expert_bytes(shares)
    routed_bytes = host_bytes * costs[0].top_k / costs[0].count
    gpu_s = (sum(share.weight_bytes for share in shares) + routed_bytes) / _GPU_BYTES_PER_S
    cached_share = capacity.expert_slots / costs[0].count

    def decode(hit_rate: float) -> float:
        return 1 / (gpu_s + (1 - hit_rate) * routed_bytes / bus_bytes_per_s)

    hit_rate = trained_hit_rate(cached_share)
    stream_s = max(1 - cached_share, 1 / costs[0].count) * host_bytes / bus_bytes_per_s
    return SpeedForecast(
        cached_share, hit_rate, decode(hit_rate), decode(cached_share), capacity.step_tokens / stream_s
    )


def trained_hit_rate(cached_share: float) -> float:
    """A curve through the rates that are reported for a trained model: 67% with an eighth, and 81% with a quarter."""
    miss_rate = (1 - cached_share) * min(1, 0.115 * float(cached_share**-0.57))
    return 1 - miss_rate
