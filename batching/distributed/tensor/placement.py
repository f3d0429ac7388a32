"""Where the ranks of --tensor-parallel go, and what each device then holds."""

from collections.abc import Sequence
from dataclasses import replace

from batching.errors import ModelError
from batching.types.memory import DeviceShare, MemoryCosts

_PER_RANK_COSTS = "cached_token", "step_token", "row", "window_token", "state", "image"


def ranks_devices(ranks: int, gpus: int) -> list[int]:
    """A GPU each or, without any, all on the CPU."""
    if 0 < gpus < ranks:
        raise ModelError(f"--tensor-parallel {ranks} needs {ranks} GPUs, and the server has {gpus}.")
    return [*range(ranks)] if gpus else [0] * ranks


def ranks_shares(
    devices: Sequence[int], layers: range, rank_costs: MemoryCosts, weight_bytes: Sequence[int]
) -> list[DeviceShare]:
    """From each rank's device and weights. They have no slots for adapters."""
    shares = []
    for device in dict.fromkeys(devices):
        sizes = [size for size, rank_device in zip(weight_bytes, devices, strict=True) if rank_device == device]
        totals = {name: getattr(rank_costs, name) * len(sizes) for name in _PER_RANK_COSTS}
        costs = replace(rank_costs, adapter_slots=0, **totals)
        shares.append(DeviceShare(device, layers, sum(sizes), costs))
    return shares
