"""Where the ranks of --tensor-parallel go, and what each device then holds."""

from collections.abc import Sequence
from dataclasses import replace

from batching.errors import ModelError
from batching.types.memory import DeviceShare, MemoryCosts

_SIZES = "cached_token", "step_token", "row", "window_token", "state", "image"


def ranks_devices(ranks: int, gpus: int) -> list[int]:
    """A GPU each or, without any, all on the CPU."""
    if 0 < gpus < ranks:
        raise ModelError(f"--tensor-parallel {ranks} needs {ranks} GPUs, and the server has {gpus}.")
    return [*range(ranks)] if gpus else [0] * ranks


def ranks_shares(
    devices: Sequence[int], layers: range, one: MemoryCosts, weight_bytes: Sequence[int]
) -> list[DeviceShare]:
    """From each rank's device and weights. They have no slots for adapters."""
    shares = []
    for device in dict.fromkeys(devices):
        sizes = [size for size, place in zip(weight_bytes, devices, strict=True) if place == device]
        costs = replace(one, adapter_slots=0, **{name: getattr(one, name) * len(sizes) for name in _SIZES})
        shares.append(DeviceShare(device, layers, sum(sizes), costs))
    return shares
