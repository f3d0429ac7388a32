"""Turns --device, --gpu-split and --memory-limit into the list of devices that models may use."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from batching.errors import DeviceError
from batching.settings import ServerSettings


class DeviceChoice(NamedTuple):
    """A DeviceChoice is one device that models may use, and how much of it."""

    gpu: int | None  # None is the CPU
    limit_gib: float | None = None
    note: str = ""  # appended to its name, to explain the limit


def choose_devices(settings: ServerSettings, gpu_count: int, counted_by: str) -> list[DeviceChoice]:
    """In the order in which a model fills them. `counted_by` says, for errors, who found that many GPUs."""
    flag = settings.device
    split = settings.gpu_split
    limit_gib = settings.memory_limit
    devices = [*range(gpu_count), None] if flag is None else _parse_device_flag(flag, gpu_count)
    gpus = [device for device in devices if device is not None]
    if len(set(devices)) < len(devices) or None in devices[:-1]:
        raise DeviceError(f"--device is {flag}, but must name each device once, and the CPU last.")
    if max(gpus, default=-1) >= gpu_count:
        raise DeviceError(f"--device is {flag}, but {counted_by} {gpu_count} GPUs. `--check` says why.")
    if len(split) > len(gpus):
        found = f"--device names {len(gpus)}" if flag else f"{counted_by} {gpu_count}"
        raise DeviceError(f"--gpu-split has sizes for {len(split)} GPUs, but {found}.")

    note = f" under --memory-limit {limit_gib:g}" if limit_gib else ""
    if not gpus:
        return [DeviceChoice(None, limit_gib, note)]
    choices = _split_gpus(gpus, split, limit_gib) if split else [DeviceChoice(gpu, limit_gib, note) for gpu in gpus]
    if None in devices:
        choices.append(DeviceChoice(None))
    return choices


def _parse_device_flag(flag: str, gpu_count: int) -> list[int | None]:
    devices: list[int | None] = []
    for name in flag.replace(" ", "").split(","):
        if name == "cpu":
            devices.append(None)
        elif name == "cuda":
            devices += range(max(1, gpu_count))  # without any GPU, naming the first leads to the error
        elif match := re.fullmatch(r"cuda:(\d+)", name):
            devices.append(int(match[1]))
        else:
            raise DeviceError(f"--device is {flag!r}, and must be cpu, cuda or cuda:N, or several joined by commas.")
    return devices


def _split_gpus(gpus: list[int], split_gib: Sequence[float], limit_gib: float | None) -> list[DeviceChoice]:
    """A GPU for which --gpu-split has no size, or 0, is not used."""
    choices = []
    for gpu, gib in zip(gpus, split_gib, strict=False):
        if limit_gib:
            gib = min(gib, limit_gib)
        if gib:
            choices.append(DeviceChoice(gpu, gib, f" within {gib:g} GiB (--gpu-split)"))
    return choices
