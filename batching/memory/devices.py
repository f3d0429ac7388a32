"""Which devices the flags name."""

import re
from typing import NamedTuple

from batching.errors import DeviceError
from batching.settings import ServerSettings


class Chosen(NamedTuple):
    gpu: int | None  # None is the CPU
    limit_gib: float | None = None
    note: str = ""  # for its name


def choose_devices(settings: ServerSettings, gpus: int, counter: str) -> list[Chosen]:
    """In the order in which a model fills them. `counter` says who found that many GPUs."""
    name, limit, split = settings.device, settings.memory_limit, settings.gpu_split
    named: list[int | None] = []
    for each in [] if name is None else name.replace(" ", "").split(","):
        if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", each)):
            raise DeviceError(f"--device is {name!r}, and must be cpu, cuda or cuda:N, or several joined by commas.")
        named += [None] if each == "cpu" else [int(match[1])] if match[1] else range(max(1, gpus))
    named = named or [*range(gpus), None]
    listed = [each for each in named if each is not None]
    if len(set(named)) < len(named) or None in named[:-1]:
        raise DeviceError(f"--device is {name}, but must name each device once, and the CPU last.")
    if max(listed, default=-1) >= gpus:
        raise DeviceError(f"--device is {name}, but {counter} {gpus} GPUs. `--check` says why.")
    if len(split) > len(listed):
        found = f"--device names {len(listed)}" if name else f"{counter} {gpus}"
        raise DeviceError(f"--gpu-split has sizes for {len(split)} GPUs, but {found}.")

    note = f" under --memory-limit {limit:g}" if limit else ""
    if not listed:
        return [Chosen(None, limit, note)]
    chosen = [Chosen(gpu, limit, note) for gpu in listed]
    if split:
        sizes = ((gpu, min(gib, limit or gib)) for gpu, gib in zip(listed, split, strict=False))
        chosen = [Chosen(gpu, gib, f" within {gib:g} GiB (--gpu-split)") for gpu, gib in sizes if gib]
    return chosen + [Chosen(None)] * (None in named)
